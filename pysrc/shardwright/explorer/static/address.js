// The page's state, in the part of its address that a browser sends to nobody.

const FILE = "file:";

/** Null if the address holds no job. */
export function readAddress(address) {
  const entries = new URLSearchParams(new URL(address).hash.slice(1));
  if (!entries.has("mode")) return null;
  const pinned = entries.get("pinned");
  return {
    ...readPicked(entries),
    view: entries.get("view"),
    pinned: pinned ? readPicked(new URLSearchParams(pinned)) : null,
  };
}

export function writeAddress(state) {
  const entries = pickedEntries(state);
  entries.set("view", state.view);
  if (state.pinned) entries.set("pinned", pickedEntries(state.pinned));
  history.replaceState(null, "", `/#${entries}`);
}

function readPicked(entries) {
  const job = { mode: entries.get("mode") === "check" ? "check" : "plan", fields: {}, files: {} };
  for (const [name, value] of entries) {
    if (name.startsWith(FILE)) job.files[name.slice(FILE.length)] = value;
    else if (!["mode", "pick", "view", "pinned"].includes(name)) job.fields[name] = value;
  }
  return { job, pick: /^\d{1,4}$/.test(entries.get("pick")) ? Number(entries.get("pick")) : null };
}

function pickedEntries({ job, pick }) {
  const entries = new URLSearchParams({ mode: job.mode, ...job.fields });
  for (const [name, text] of Object.entries(job.files)) entries.set(FILE + name, text);
  if (pick !== null) entries.set("pick", pick);
  return entries;
}
