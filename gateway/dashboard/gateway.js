// Calls to the gateway. The key is kept for this tab alone: other programs use this port too.

export const key = () => sessionStorage.getItem("key");

export const setKey = (value) => sessionStorage.setItem("key", value);

/** Throws the gateway's own message, with its `status`. */
export async function call(path, options = {}) {
  const bytes = String.fromCharCode(...new TextEncoder().encode(key() ?? ""));
  const response = await fetch(path, { ...options, headers: { authorization: `Bearer ${bytes}` } });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `the gateway answered ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** The data of a stream's events. An error among them, or an early end, is thrown. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const data = JSON.parse(line.slice("data: ".length));
      if (data.error) throw new Error(data.error.message);
      yield data;
    }
  }
  throw new Error("the connection ended before the reply did");
}

/** Prometheus's text, as `{name, model, tier, value}` for each sample. */
export function samples(text) {
  const sample = /^rootstock_(\w+)\{model="((?:[^"\\]|\\.)*)"(?:,tier="(\w+)")?\} (\S+)$/gms;
  return [...text.matchAll(sample)].map(([, name, model, tier, value]) => ({
    name,
    model: model.replace(/\\(.)/g, (_, mark) => (mark === "n" ? "\n" : mark)),
    tier,
    value: Number(value),
  }));
}
