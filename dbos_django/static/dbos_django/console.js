"use strict";
{
  // A page is live if this element has data-refresh, the pause between refreshes in milliseconds.
  const page = document.getElementById("dbos-page");
  const stale = document.getElementById("dbos-stale");
  const ANSWER_WITHIN_MS = 10_000;
  const OLD_AFTER_MS = 60_000;
  let shownAt = new Date();

  // Shows the notice with this reason, or with null none.
  function sayStale(reason) {
    const notice = stale?.firstElementChild;
    if (notice) {
      const time = shownAt.toLocaleString(document.documentElement.lang || undefined);
      notice.textContent = reason ? stale.dataset[reason].replace("{time}", time) : "";
      notice.classList.toggle("dbos-bad", reason !== "old");
      notice.hidden = !reason;
    }
  }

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

  // Returns why the page could not be refreshed, or null.
  async function refresh() {
    const signal = AbortSignal.timeout(ANSWER_WITHIN_MS);
    const response = await fetch(location.href, { redirect: "manual", signal });
    if (response.type === "opaqueredirect" || [401, 403, 404].includes(response.status)) {
      return "refused";
    }
    const html = new DOMParser().parseFromString(await response.text(), "text/html");
    const fresh = html.getElementById("dbos-page");
    if (!response.ok || !fresh) {
      return "unreachable";
    }
    // A part that has moved is replaced, not merged.
    for (const details of page.querySelectorAll("details[open]")) {
      html.getElementById(details.id)?.setAttribute("open", "");
    }
    merge(page, fresh);
    shownAt = new Date();
    return null;
  }

  // Waits for the time to pass, or for the user to return to the tab.
  function pause(ms) {
    return new Promise((resolve) => {
      const wake = () => {
        document.removeEventListener("visibilitychange", wake);
        resolve();
      };
      document.addEventListener("visibilitychange", wake);
      setTimeout(wake, ms);
    });
  }

  async function keepTrue() {
    while (page?.dataset.refresh) {
      await pause(page.dataset.refresh);
      if (!document.hidden) {
        const problem = await refresh().catch(() => "unreachable");
        sayStale(problem);
        if (problem === "refused") {
          return; // Asking again would only pile up warnings for the user's next page.
        }
      }
    }
    // A form needs no notice, because the server checks it again when it is submitted.
    if (!document.querySelector("input[name=once]")) {
      setTimeout(sayStale, OLD_AFTER_MS, "old");
    }
  }

  keepTrue();

  // The Back button loads a form anew. With the form's token in the address, the server can tell
  // that it is one which has been submitted already (see admin/once.py).
  const token = document.querySelector("form[data-once] input[name=once]");
  if (token) {
    const address = new URL(location.href);
    address.searchParams.set(token.name, token.value);
    history.replaceState(null, "", address);
  }
}
