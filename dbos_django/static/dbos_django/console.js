"use strict";
{
  const page = document.getElementById("dbos-page");

  // Replaces only the parts that have changed, so that the rest keeps its scroll and its focus.
  function merge(old, fresh) {
    const ids = (parent) => Array.from(parent.children, (child) => child.id);
    const sameParts = ids(old).join() === ids(fresh).join() && ids(old).every(Boolean);
    if (sameParts && old.children.length) {
      Array.from(old.children).forEach((child, index) => {
        const other = fresh.children[index];
        if (!child.isEqualNode(other)) {
          child.className = other.className;
          merge(child, other);
        }
      });
    } else {
      old.replaceChildren(...fresh.cloneNode(true).childNodes);
    }
  }

  function isInUse() {
    const selection = getSelection();
    const selecting = !selection.isCollapsed && page.contains(selection.anchorNode);
    return document.hidden || selecting || page.querySelector(":focus-visible") !== null;
  }

  async function refresh() {
    const response = await fetch(location.href);
    if (response.redirected) {
      // The object is gone or the session has ended. Asking again would only repeat that.
      delete page.dataset.refresh;
      return;
    }
    const html = new DOMParser().parseFromString(await response.text(), "text/html");
    const fresh = html.getElementById("dbos-page");
    if (!response.ok || !fresh) {
      throw new Error(`The server answered ${response.status}`);
    }
    for (const details of page.querySelectorAll("details[open]")) {
      html.getElementById(details.id)?.setAttribute("open", "");
    }
    merge(page, fresh);
    if (!fresh.dataset.refresh) {
      delete page.dataset.refresh;
    }
  }

  async function keepFresh() {
    while (page.dataset.refresh) {
      await new Promise((resolve) => setTimeout(resolve, page.dataset.refresh));
      if (!isInUse()) {
        const failed = await refresh().then(() => false, () => true);
        page.toggleAttribute("data-stale", failed);
      }
    }
  }

  if (page) {
    keepFresh();
  }

  // A double click must not make two forks.
  for (const form of document.querySelectorAll("form[data-once]")) {
    let sent = false;
    form.addEventListener("submit", (event) => {
      if (sent) {
        event.preventDefault();
      }
      sent = true;
    });
    addEventListener("pageshow", () => {
      sent = false;
    });
  }
}
