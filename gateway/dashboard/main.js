// Reads the gateway once a second, and hands each part of the page its share.

import { offerModels } from "./chat.js";
import { call, key, samples, setKey } from "./gateway.js";
import { showCrashes, showModels } from "./models.js";
import { $, showState } from "./page.js";
import { plot } from "./plots.js";
import { showSnippet } from "./snippets.js";

const POLL_MS = 1000;
const LISTING_MS = 30_000; // a listing reads the disk
const PATIENCE_MS = 10_000;

let listing = [];
let listedAt = -Infinity;

const get = (path) => call(path, { signal: AbortSignal.timeout(PATIENCE_MS) });

async function read() {
  if (performance.now() - listedAt > LISTING_MS) {
    listing = (await (await get("v1/models")).json()).data;
    listedAt = performance.now();
  }
  const status = await (await get("status")).json();
  plot(samples(await (await get("metrics")).text()));

  const kept = ({ model }) => listing.some(({ id }) => id === model); // else it has been deleted
  const used = [...status.workers, ...status.unloaded.filter(kept)];
  const known = new Map(used.map((each) => [each.model, each]));
  for (const { id, kind, context_length } of listing) {
    const model = known.get(id) ?? { model: id, kind, state: "unloaded" };
    known.set(id, { ...model, context: model.context ?? context_length });
  }
  const models = [...known.values()];
  showModels(models, status.memory);
  showCrashes(status.crashes);
  offerModels(models.filter((each) => each.kind === "generation").map((each) => each.model));
  showSnippet();
}

async function poll() {
  try {
    await read();
    $("main").hidden = false;
    $("main").classList.remove("stale");
    showState($("#connection"), "ready", "Serving");
  } catch (error) {
    if (error.status === 401) return askForKey();
    listedAt = -Infinity;
    $("main").classList.add("stale");
    showState($("#connection"), "failed", "No answer; retrying");
  }
  setTimeout(poll, POLL_MS);
}

function askForKey() {
  showState($("#connection"), "locked", "Locked");
  $("main").hidden = true;
  $("#wrong-key").hidden = key() === null;
  $("#unlock").hidden = false;
  $("#key").focus();
}

$("#unlock").onsubmit = (event) => {
  event.preventDefault();
  setKey($("#key").value.trim());
  $("#unlock").reset();
  $("#unlock").hidden = true;
  poll();
};

poll();
