// Opens and closes a child on the timeline without leaving the page. Each toggle is a link to the
// same page with that child open or closed, so it also works without this script.
"use strict";
document.addEventListener("click", async (event) => {
  const toggle = event.target.closest("a.dbos-toggle");
  if (!toggle || event.ctrlKey || event.metaKey || event.shiftKey) {
    return;
  }
  event.preventDefault();
  const address = toggle.href.split("#")[0];
  try {
    const response = await fetch(address);
    const html = new DOMParser().parseFromString(await response.text(), "text/html");
    const [old, fresh] = [document, html].map((page) => page.getElementById("dbos-steps"));
    for (const part of old.querySelectorAll("details[open], input:checked")) {
      html.getElementById(part.id)?.setAttribute(part.open ? "open" : "checked", "");
    }
    // A live page refreshes from its address, which therefore has to name the open children.
    old.replaceChildren(...fresh.childNodes);
    history.replaceState(null, "", address);
    document.getElementById(toggle.id)?.focus({ preventScroll: true });
  } catch {
    location.assign(address);
  }
});
