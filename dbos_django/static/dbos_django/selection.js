// Selects the rows of a list for an action. Django has a script for this, but themes replace it
// with one that needs their own markup.
"use strict";
if (document.querySelector("#changelist-form .actions")) {
  const form = document.getElementById("changelist-form");
  const boxes = [...form.querySelectorAll("input.action-select")];
  const across = form.elements.select_across;
  const [toggle, counter, offer, notice] = ["action-toggle", "dbos-ticked", "dbos-select-all", "dbos-all-selected"]
    .map((id) => document.getElementById(id));
  let previous = null;

  function show(everyMatch) {
    const ticked = boxes.filter((box) => box.checked).length;
    toggle.checked = ticked === boxes.length;
    across.value = everyMatch ? 1 : 0;
    counter.firstElementChild.textContent = ticked;
    counter.hidden = everyMatch;
    if (offer) {
      offer.hidden = everyMatch || !toggle.checked;
      notice.hidden = !everyMatch;
    }
  }

  function tick(some, checked) {
    some.forEach((box) => (box.checked = checked));
    show(false);
  }

  toggle.addEventListener("click", () => tick(boxes, toggle.checked));
  boxes.forEach((box, index) => {
    box.addEventListener("click", (event) => {
      const other = event.shiftKey ? previous ?? index : index;
      tick(boxes.slice(Math.min(index, other), Math.max(index, other) + 1), box.checked);
      previous = index;
    });
  });
  offer?.addEventListener("click", (event) => {
    event.preventDefault();
    show(true);
  });
  notice?.querySelector("a").addEventListener("click", (event) => {
    event.preventDefault();
    tick(boxes, false);
  });
  // After Back, the browser restores the ticks. Only they count, and not an earlier "Select all".
  addEventListener("pageshow", () => show(false));
}
