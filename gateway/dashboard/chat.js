// A conversation with one model, streamed.

import { call, events } from "./gateway.js";
import { $, counted, duration, element, number, phrases, write } from "./page.js";

const turns = $("#turns");
let history = [];
let running = null; // stops the reply that is being written

export function offerModels(names) {
  const select = $("#model");
  for (const option of [...select.options]) if (!names.includes(option.value)) option.remove();
  const offered = [...select.options].map((option) => option.value);
  for (const name of names) if (!offered.includes(name)) select.add(new Option(name, name));
}

$("#ask").onsubmit = (event) => {
  event.preventDefault();
  if (running) running.abort();
  else if ($("#message").value.trim()) ask($("#message").value);
};

$("#message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("#ask").requestSubmit();
};

$("#clear").onclick = () => {
  running?.abort();
  history = [];
  turns.replaceChildren();
};

async function ask(text) {
  const [reasoning, content, ending] = ["reasoning note", "content", "note"].map((name) =>
    element("p", name),
  );
  const past = history; // Clear may replace it meanwhile
  const question = { role: "user", content: text };
  const request = { model: $("#model").value, messages: [...past, question], stream: true };
  const body = JSON.stringify({ ...request, stream_options: { include_usage: true } });
  const { signal } = (running = new AbortController());
  $("#message").value = "";
  write($("#send"), "Stop");
  write(ending, "…");
  turns.ariaBusy = "true"; // a screen reader gets the whole reply, not each token
  turns.append(element("li", "user", text), element("li", "", reasoning, content, ending));
  turns.scrollTop = turns.scrollHeight;

  const began = performance.now();
  let first, cut;
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal });
    for await (const { choices: [choice], usage } of events(response)) {
      first ??= performance.now();
      cut ||= choice?.finish_reason === "length";
      following(() => {
        if (choice?.delta.reasoning_content) reasoning.append(choice.delta.reasoning_content);
        if (choice?.delta.content) content.append(choice.delta.content);
        if (usage) write(ending, summary(usage.completion_tokens, began, first, cut));
      });
    }
  } catch (error) {
    ending.className = signal.aborted ? "note" : "error";
    following(() => write(ending, signal.aborted ? "Stopped" : error.message));
  }
  if (content.textContent) past.push(question, { role: "assistant", content: content.textContent });
  running = null;
  turns.ariaBusy = "false";
  write($("#send"), "Send");
}

function summary(tokens, began, first, cut) {
  const rate = (1000 * (tokens - 1)) / (performance.now() - first);
  return phrases(
    counted(tokens, "token"),
    Number.isFinite(rate) && rate && `${number(rate)} tokens/s`,
    `first after ${duration((first - began) / 1000)}`,
    cut && "cut at the token limit",
  );
}

/** Keeps the end in view, unless the reader has scrolled back. */
function following(change) {
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 30;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}
