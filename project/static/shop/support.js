// Shows the chat's stream as it grows. If a step runs again, its earlier words are taken back.

const chat = document.getElementById("chat");
const source = new EventSource(chat.dataset.url);
const shown = new Map();

function newBubble(kind) {
  return Object.assign(chat.appendChild(document.createElement("li")), { className: kind });
}

source.onmessage = ({ data, lastEventId }) => {
  const value = JSON.parse(data);
  const isWord = typeof value === "string";
  const kind = isWord ? "agent" : "customer" in value ? "customer" : "waiting";
  const bubble = isWord && chat.lastChild?.className === kind ? chat.lastChild : newBubble(kind);
  shown.set(lastEventId, bubble.appendChild(new Text(isWord ? value : value[kind])));
  // The agent says nothing more until a manager has decided.
  document.getElementById("waiting").hidden = kind !== "waiting";
  document.getElementById("message").hidden = kind === "waiting";
};

source.addEventListener("discard", ({ data }) => {
  for (const id of JSON.parse(data)) shown.get(id)?.remove();
  for (const bubble of chat.querySelectorAll("li:empty")) bubble.remove();
});

source.addEventListener("end", () => source.close());
