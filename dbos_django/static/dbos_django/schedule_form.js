"use strict";
{
  // Renews a schedule's next runs as its timing is typed. Without this script, or if a request
  // fails, saving shows them first (see admin/schedule_editor.py).
  const timing = document.getElementById("dbos-timing");
  const PAUSE_MS = 200;
  let timer, request;

  async function preview() {
    const body = new FormData(timing.closest("form"));
    body.set("_preview", "");
    request = new AbortController();
    const response = await fetch(location.href, { method: "POST", body, signal: request.signal });
    const html = new DOMParser().parseFromString(await response.text(), "text/html");
    const fresh = html.getElementById("dbos-next-runs");
    if (fresh) {
      document.getElementById(fresh.id).replaceChildren(...fresh.childNodes);
    }
  }

  timing?.addEventListener("input", () => {
    clearTimeout(timer);
    request?.abort();
    timer = setTimeout(() => preview().catch(() => {}), PAUSE_MS);
  });
}
