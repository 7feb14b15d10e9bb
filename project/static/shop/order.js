// Polls the order's progress. The offset asks only for journal entries that are not shown yet.

const url = document.getElementById("progress").dataset.url;
const stages = [...document.getElementById("stages").children];
const journal = document.getElementById("journal");
const notice = document.getElementById("notice");
const badge = document.getElementById("status");

function say(text) {
  notice.textContent = text;
  notice.hidden = !text;
}

function explain({ order, answered, status, stage, done }) {
  if (order === "cancelled") return "The order is cancelled. Any stock and money go back.";
  if (done && status !== "SUCCESS") return "The order's workflow has stopped.";
  if (answered[stage] === true) return "The answer is yes. Waiting for a worker to go on.";
  if (answered[stage] === false) return "The answer is no. Waiting for a worker to cancel the order.";
  return stage ? "" : "Waiting for a worker to pick up the order.";
}

function show(progress) {
  const { order, answered, stage, done } = progress;
  const reached =
    stage === "done" ? stages.length : stages.findIndex((item) => item.dataset.stage === stage);
  stages.forEach((item, index) => {
    if (index === reached) item.className = done ? "failed" : "current";
    else item.className = index < reached ? "passed" : "";
  });
  for (const element of document.querySelectorAll("[data-during]")) {
    element.hidden = done || element.dataset.during !== stage || answered[stage] !== null;
  }
  for (const text of progress.journal) {
    journal.appendChild(document.createElement("li")).textContent = text;
  }
  badge.textContent = badge.dataset.status = order;
  say(explain(progress));
}

async function poll(workflow, offset) {
  let delay = 3000;
  try {
    const response = await fetch(`${url}?offset=${offset}`);
    if (response.status === 404) return say("This order's progress is no longer on record.");
    if (!response.ok) throw new Error(response.statusText);
    const progress = await response.json();
    // An operator's fork has taken the order over, and has a journal of its own.
    if (workflow && workflow !== progress.workflow) return location.reload();
    show(progress);
    // A stopped workflow's order can still change: it is undone, or an operator resumes it.
    if (progress.done && ["shipped", "cancelled"].includes(progress.order)) return;
    ({ workflow, offset } = progress);
    if (!document.hidden) delay = progress.done ? 1500 : 500;
  } catch {
    say("The shop is not answering. Trying again.");
  }
  setTimeout(poll, delay, workflow, offset);
}

poll(null, 0);
