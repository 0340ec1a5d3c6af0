// One step, rank by rank. Each zoom asks the server for what is then in view.

import { ask } from "../api.js";
import { colour, draw, plain, showLegend } from "../charts.js";
import { button, byId, element } from "../dom.js";

const DETAILS = {
  tasks: "Every task is drawn.",
  passes: "Whole passes are drawn; zoom in for their layers.",
  shares: "Heights are shares of the time; zoom in for the passes.",
};
const HOW =
  "Drag across a span, or click a box, to zoom. Thin strips are a rank's links, as high as " +
  "they are busy. 2F5 is stage 2's forward of micro-batch 5.";
const PIXELS_FOR_A_LETTER = 7;
const MARGINS_PX = 80;
const NARROWEST_S = 1e-6;

const chart = byId("timeline-chart");
let context;
let shown; // the last reply, with the window that was last asked for

const MOVES = [
  ["Whole step", "0", () => zoomTo(0, shown.step_time_s)],
  ["One pass", "1", () => zoomAround(...shown.pass_s)],
  ["Zoom in", "+", () => move(0, 1 / 3)],
  ["Zoom out", "-", () => move(0, 3)],
  ["Earlier", "ArrowLeft", () => move(-0.5, 1)],
  ["Later", "ArrowRight", () => move(0.5, 1)],
];

for (const [words, key, act] of MOVES) {
  byId("timeline-tools").append(button(words, () => shown && act(), { title: `Key: ${key}` }));
}
const phases = byId("timeline-tools").appendChild(element("span", { id: "phases" }));
chart.addEventListener("keydown", (event) => {
  const found = MOVES.find(([, key]) => key === event.key.replace("=", "+"));
  if (!found || !shown || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  found[2]();
});

export function showTimeline(given) {
  [context, shown] = [given, null];
  return showWindow(null);
}

/** By a share of the window's width, and to a multiple of it. */
function move(shift, scale) {
  const [low, high] = shown.window_s;
  const [middle, half] = [(low + high) / 2 + shift * (high - low), (scale * (high - low)) / 2];
  zoomTo(middle - half, middle + half);
}

function zoomAround(start, finish) {
  zoomTo(start - 0.05 * (finish - start), finish + 0.05 * (finish - start));
}

function zoomTo(low, high) {
  if (!shown) return; // another job's is on its way
  const width = Math.min(Math.max(high - low, NARROWEST_S), shown.step_time_s);
  const start = Math.max(Math.min(low, shown.step_time_s - width), 0);
  shown.window_s = [start, start + width];
  context.track(() => showWindow(shown.window_s));
}

async function showWindow(window_s) {
  const width_px = Math.min(Math.max(chart.clientWidth - MARGINS_PX, 100), 4000);
  shown = await ask("timeline", { ...context.question, window_s, width_px }, "view");
  const { kinds, ranks, detail } = shown;
  if (!window_s) phases.replaceChildren(...Object.entries(shown.phases).map(phaseButton));
  const stride = Math.ceil(ranks.length / 16);
  const named = [...ranks.keys()].filter((rank) => rank % stride === 0);
  const layout = {
    height: Math.min(Math.max(56 * ranks.length, 170), 420 + 3 * ranks.length) + 30,
    margin: { l: 16 + PIXELS_FOR_A_LETTER * ranks.at(-1).length, r: 24, t: 6, b: 26 },
    plot_bgcolor: colour("idle"),
    barmode: "overlay",
    xaxis: {
      range: [...shown.window_s],
      fixedrange: false,
      ticksuffix: " s",
      exponentformat: "none",
      showgrid: false,
    },
    yaxis: {
      range: [ranks.length - 0.5, -0.5],
      tickvals: named,
      ticktext: named.map((rank) => plain(ranks[rank])),
      showgrid: false,
    },
  };
  chart.dataset.detail = detail;
  byId("timeline-detail").textContent = `${DETAILS[detail]} ${HOW}`;
  showLegend(chart, kinds.map((each) => [each.kind, each.colour]));
  await draw(chart, [...kinds.map(bars), labels()], layout, {
    plotly_relayout: (change) => {
      if ("xaxis.range[0]" in change) zoomTo(change["xaxis.range[0]"], change["xaxis.range[1]"]);
      else if ("width" in change && shown) zoomTo(...shown.window_s); // the detail suits the width
    },
    plotly_click: ({ points: [{ data, pointIndex }] }) =>
      zoomAround(data.base[pointIndex], data.base[pointIndex] + data.x[pointIndex]),
  });
}

function phaseButton([name, span_s]) {
  return button(name[0].toUpperCase() + name.slice(1), () => zoomTo(...span_s));
}

function pixels(seconds) {
  return (seconds / (shown.window_s[1] - shown.window_s[0])) * (chart.clientWidth - MARGINS_PX);
}

function bars({ kind, colour: fill, start_s, duration_s, top, height, name }) {
  const isWork = (at) => height[at] > 0.3;
  const outline = (seconds, at) =>
    (shown.detail !== "shares" && isWork(at) && pixels(seconds) > 5 ? 0.5 : 0);
  return {
    type: "bar",
    orientation: "h",
    name: kind,
    base: start_s,
    x: duration_s,
    y: top.map((each, at) => each + height[at] / 2),
    width: height,
    customdata: name.map((each, at) => [plain(each), 1000 * duration_s[at]]),
    hovertemplate: `${kind.replace("_", " ")}: %{customdata[0]}, %{customdata[1]:,.4~r} ms<extra></extra>`,
    marker: { color: fill, line: { color: colour("idle"), width: duration_s.map(outline) } },
  };
}

/** The names of the boxes that have room for theirs. */
function labels() {
  const trace = { type: "scatter", mode: "text", hoverinfo: "skip", x: [], y: [], text: [] };
  const [low, high] = shown.window_s;
  const colours = [];
  const kinds = shown.detail === "shares" ? [] : shown.kinds;
  for (const { kind, start_s, duration_s, top, height, name } of kinds) {
    name.forEach((text, at) => {
      const start = Math.max(start_s[at], low);
      const finish = Math.min(start_s[at] + duration_s[at], high);
      const isTall = height[at] / shown.ranks.length > 0.03 && height[at] > 0.3;
      if (!isTall || pixels(finish - start) < PIXELS_FOR_A_LETTER * text.length + 4) return;
      trace.x.push((start + finish) / 2);
      trace.y.push(top[at] + height[at] / 2);
      trace.text.push(plain(text));
      colours.push(["forward", "optimizer", "weight_gradient"].includes(kind) ? "white" : "#1f2933");
    });
  }
  return { ...trace, textfont: { size: 11, color: colours } };
}
