"use strict";
{
  const page = document.getElementById("dbos-page");

  // Changes only what differs, so that focus, selection, scrolling and open steps all stay.
  function merge(old, fresh) {
    if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) {
      old.replaceWith(fresh);
    } else if (old.nodeType !== Node.ELEMENT_NODE) {
      if (old.data !== fresh.data) {
        old.data = fresh.data;
      }
    } else if (!old.isEqualNode(fresh)) {
      for (const name of old.getAttributeNames()) {
        if (name !== "open" && !fresh.hasAttribute(name)) {
          old.removeAttribute(name);
        }
      }
      for (const { name, value } of fresh.attributes) {
        old.setAttribute(name, value);
      }
      const [had, has] = [[...old.childNodes], [...fresh.childNodes]];
      has.forEach((child, index) => (had[index] ? merge(had[index], child) : old.append(child)));
      had.slice(has.length).forEach((child) => child.remove());
    }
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
    // A part that has moved is replaced, not merged.
    for (const details of page.querySelectorAll("details[open]")) {
      html.getElementById(details.id)?.setAttribute("open", "");
    }
    merge(page, fresh);
  }

  async function keepFresh() {
    while (page.dataset.refresh) {
      await new Promise((resolve) => setTimeout(resolve, page.dataset.refresh));
      if (!document.hidden) {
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
