// Asks the server. A newer question on a channel cancels the older, and the server drops its work.

const UNNOTICED_MS = 350;

const token = takeToken();
const open = new Map();
const fading = new Map();

/** The library's message, with the controls that it names. */
export class Problem extends Error {
  constructor({ message, controls = [] }) {
    super(message);
    this.controls = controls;
  }
}

/** Out of the address, so that neither the history nor a copied link has it. */
function takeToken() {
  const given = new URLSearchParams(location.search).get("token");
  if (given) {
    localStorage.setItem("token", given);
    history.replaceState(null, "", `/${location.hash}`);
  }
  return localStorage.getItem("token");
}

export function cancel(...channels) {
  for (const channel of channels) open.get(channel)?.abort();
}

/** Throws a Problem, or an AbortError once it is stale. It is sent `after` that promise, if any. */
export async function ask(name, question, channel = name, after = null) {
  cancel(channel);
  const controller = new AbortController();
  open.set(channel, controller);
  if (after) await after;
  const reply = await post(name, question, controller.signal);
  controller.signal.throwIfAborted();
  if (reply.problem) throw new Problem(reply.problem);
  return reply;
}

async function post(name, question, signal) {
  const headers = { Authorization: `Bearer ${token}`, "Content-Type": "application/json" };
  const request = { method: "POST", headers, body: JSON.stringify(question), signal };
  try {
    const response = await fetch(`/api/${name}`, request);
    if (response.ok) return await response.json();
    const failed = "The server failed on this job; its terminal says why.";
    return { problem: { message: response.status === 403 ? await response.text() : failed } };
  } catch {
    return { problem: { message: "The server does not answer. Run `shardwright explore` again." } };
  }
}

/** What stays busy turns stale. A delayed CSS transition would take a core from the search. */
export function showState(shown, state) {
  if (state !== "busy") {
    clearTimeout(fading.get(shown));
    shown.classList.remove("stale");
  } else if (shown.dataset.state !== "busy") {
    fading.set(shown, setTimeout(() => shown.classList.add("stale"), UNNOTICED_MS));
  }
  shown.dataset.state = state;
}

/** Runs `work`, and keeps the element's state: busy, then ready or problem. */
export async function tracking(shown, work, onProblem) {
  showState(shown, "busy");
  try {
    await work();
    showState(shown, "ready");
  } catch (error) {
    if (error.name === "AbortError") return;
    if (!(error instanceof Problem)) throw error;
    onProblem(error);
    showState(shown, "problem");
  }
}
