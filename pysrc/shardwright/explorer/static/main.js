// Holds the page's state, and brings the answer and the open view up to date with it.

import { readAddress, writeAddress } from "./address.js";
import { showAnswer, showNotes, showRefusal } from "./answer.js";
import { ask, cancel, showState, tracking } from "./api.js";
import { buildControls, showDefaults, showFields, showProblem } from "./controls.js";
import { button, byId, copy } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { acceptFiles, fieldsNaming, showFiles } from "./files.js";
import { showRanking } from "./ranking.js";
import { buildTabs, showTab } from "./tabs.js";
import { showCompare } from "./views/compare.js";
import { showFits } from "./views/fits.js";
import { showLaunch } from "./views/launch.js";
import { showOverview } from "./views/overview.js";
import { showTimeline } from "./views/timeline.js";
import { askWhy } from "./why.js";

const VIEWS = {
  overview: showOverview,
  timeline: showTimeline,
  fits: showFits,
  compare: showCompare,
  launch: showLaunch,
};

const state = { job: null, pick: null, pinned: null, view: "overview" };
const lastOfMode = { plan: Object.values(EXAMPLES)[0], check: null };
let answer = null; // of the state as it is, or null
let lastChanged = null;
let scheduled;

/** What views may do to the state. */
const actions = {
  pick(row) {
    state.pick = row;
    schedule();
  },
  setFields(fields) {
    setJob({ ...state.job, fields: { ...state.job.fields, ...fields } });
  },
  pin(pinned) {
    state.pinned = pinned;
    openView("compare");
  },
};

function setJob(job, pick = null) {
  [state.job, state.pick, lastChanged] = [structuredClone(job), pick, null];
  byId("job").elements.mode.value = job.mode;
  showFields(job);
  showFiles(job, editFiles);
  schedule();
}

const isShown = (job) => JSON.stringify(job) === JSON.stringify(state.job);
const showsExample = () => Object.values(EXAMPLES).some(isShown);
const emptyJob = (mode) => ({ mode, fields: { gpu: state.job.fields.gpu ?? "h100" }, files: {} });

function edit(control, change) {
  const job = { ...state.job, ...change };
  if (isShown(job)) return;
  [state.job, state.pick, lastChanged] = [job, null, control];
  schedule();
}

function editField(name, text) {
  const fields = { ...state.job.fields, [name]: text };
  if (!text) delete fields[name];
  const isUsed = ([file]) => state.job.mode === "check" || Object.values(fields).join().includes(file);
  edit(name, { fields, files: Object.fromEntries(Object.entries(state.job.files).filter(isUsed)) });
}

/** An example's GPU count must not override the launch that replaces it. */
function editFiles(files) {
  const replacesExample = showsExample() && Object.keys(state.job.files).some((name) => !files[name]);
  edit("files", { ...(replacesExample ? emptyJob("check") : {}), files });
  if (replacesExample) showFields(state.job);
}

function setMode(mode) {
  lastOfMode[state.job.mode] = state.job;
  setJob(lastOfMode[mode] ?? emptyJob(mode));
}

/** What describes no model and no GPU is a launch. */
function addFiles(files) {
  const naming = fieldsNaming(files);
  const isLaunch = Object.keys(files).length > Object.keys(naming).length;
  if (isLaunch && (state.job.mode === "plan" || showsExample())) {
    lastOfMode[state.job.mode] = state.job;
    setJob(emptyJob("check"));
  }
  const fields = { ...state.job.fields, ...naming };
  setJob({ ...state.job, fields, files: { ...state.job.files, ...files } });
}

/** Changes that come at once make one question. */
function schedule() {
  answer = null;
  cancel("answer", "notes", "view", "why");
  for (const id of ["results", "views"]) showState(byId(id), "busy");
  clearTimeout(scheduled);
  scheduled = setTimeout(() => tracking(byId("results"), refresh, refuse));
}

async function refresh() {
  const question = { job: state.job, pick: state.pick };
  answer = await ask("answer", question);
  const notes = ask("notes", question);
  showRefusal(null);
  showProblem(null);
  showDefaults(answer.taken);
  showAnswer(answer);
  showRanking(answer, actions.pick);
  askWhy(state);
  openView(state.view);
  showNotes(await notes);
}

function refuse(problem) {
  showState(byId("views"), "problem");
  showRefusal(problem);
  showProblem(problem, lastChanged);
  writeAddress(state);
}

function openView(view) {
  state.view = view;
  showTab(view);
  if (!answer) return;
  writeAddress(state);
  cancel("view");
  const context = { question: { job: state.job, pick: state.pick }, answer, pinned: state.pinned };
  track(() => VIEWS[view]({ ...context, actions, track }));
}

function track(work) {
  const shown = byId("view-problem");
  shown.textContent = "";
  return tracking(byId("views"), work, (problem) => (shown.textContent = problem.message));
}

function restore(address) {
  const { job, pick, pinned = null, view } = readAddress(address) ?? { job: lastOfMode.plan };
  state.pinned = pinned;
  setJob(job, pick);
  openView(Object.hasOwn(VIEWS, view) ? view : "overview");
}

function listen() {
  for (const [name, job] of Object.entries(EXAMPLES)) {
    byId("examples").append(button(name, () => setJob(job)));
  }
  const on = (id, event, listener) =>
    byId(id).addEventListener(event, (happened) => {
      happened.preventDefault();
      listener(happened.target);
    });
  on("job", "submit", () => {});
  on("skip", "click", () => byId("results").focus());
  on("glance", "click", () => byId("results").scrollIntoView());
  on("modes", "change", (radio) => setMode(radio.value));
  on("why", "submit", () => askWhy(state));
  on("pin", "click", () => actions.pin({ job: state.job, pick: state.pick }));
  on("copy-link", "click", (pressed) => copy(location.href, pressed));
  acceptFiles(addFiles, (message) => (byId("problem-files").textContent = message));
  // By now, a late answer may have written the old job over the new address.
  addEventListener("hashchange", (event) => restore(event.newURL));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => openView(state.view));
}

try {
  buildControls((await ask("controls", {})).groups, editField);
  buildTabs(openView);
  listen();
  restore(location.href);
} catch (problem) {
  showRefusal(problem);
}
