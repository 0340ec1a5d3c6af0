// The time breakdown, the memory of each stage, and step time against memory.

import { ask } from "../api.js";
import { colour, draw, plain, showLegend } from "../charts.js";
import { byId, element } from "../dom.js";

let known = { answerOf: null, frontier: [] };

export async function showOverview({ question, answer, actions }) {
  const answerOf = JSON.stringify([question.job, answer.frontier_of]);
  const isKnown = known.answerOf === answerOf;
  showTime(answer);
  const charts = [drawMemory(answer), drawFrontier(answer, isKnown ? known.frontier : [], actions)];
  const drawn = Promise.all(charts).then(() => (byId("overview").dataset.shows = answer.title));
  if (isKnown) return drawn;
  // The frontier's searches would take the cores that the browser paints with.
  const { frontier } = await ask("frontier", question, "view", drawn.then(painted));
  known = { answerOf, frontier };
  await drawFrontier(answer, frontier, actions);
}

function painted() {
  return new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
}

function showTime({ time, colours }) {
  const rows = time.rows.map(([part, seconds, share]) => {
    const bar = element("span", { class: "bar" });
    Object.assign(bar.style, { width: share, background: colours[part] });
    const cells = [part, seconds, share].map((text) => element("span", {}, text));
    return element("li", {}, cells, element("span", { class: "track" }, bar));
  });
  byId("time-parts").replaceChildren(element("ul", {}, rows));
}

function limitLine(axis, gib) {
  const [along, across] = axis === "x" ? ["x", "y"] : ["y", "x"];
  return {
    type: "line",
    [`${along}0`]: gib,
    [`${along}1`]: gib,
    [`${across}ref`]: "paper",
    [`${across}0`]: 0,
    [`${across}1`]: 1,
    line: { color: colour("bad"), width: 1.5, dash: "dot" },
  };
}

function drawMemory({ plan, colours, memory_limit_gib: limit }) {
  const [chart, stages] = [byId("memory-chart"), plan.memory_by_stage_gib];
  const held = Object.keys(stages[0]).filter((name) => stages.some((stage) => stage[name] > 0));
  const traces = held.map((name) => ({
    type: "bar",
    name,
    y: stages.map((stage) => stage[name]),
    marker: { color: colours[name] },
    hovertemplate: `rank %{x}: ${name.replace("_", " ")} %{y:.1f} GiB<extra></extra>`,
  }));
  const tallest = Math.max(limit, plan.peak_memory_gib);
  const spare = Math.max(0, (3 - stages.length) / 2);
  const limitWords = `limit: ${limit.toFixed(1)} GiB, after slack, overhead and headroom`;
  const swatches = held.map((name) => [name, colours[name]]);
  showLegend(chart, [...swatches, [limitWords, colour("bad"), "dotted"]]);
  return draw(chart, traces, {
    barmode: "stack",
    shapes: [limitLine("y", limit)],
    xaxis: {
      showgrid: false,
      tickprefix: "rank ",
      dtick: Math.ceil(stages.length / 4),
      range: [-0.5 - spare, stages.length - 0.5 + spare],
      ...(spare ? { tickvals: stages.map((_, rank) => rank) } : {}),
    },
    yaxis: { ticksuffix: " GiB", range: [0, 1.06 * tallest] },
  });
}

function drawFrontier({ ranking, row, memory_limit_gib: limit }, frontier, actions) {
  const ranked = ranking.plans.map((plan, at) => ({
    use: plan.peak_memory_gib,
    step_time_s: plan.step_time_s,
    name: plan.caption.replace(/(, [^,]*, [^,]*, [^,]*), /, "$1\n"),
    row: at,
  }));
  const rivals = ranked.filter((point) => ranking.plans[point.row].is_comparable);
  const trace = (name, points, marker, more = {}) => ({
    type: "scatter",
    mode: "markers",
    name,
    x: points.map((point) => point.use),
    y: points.map((point) => point.step_time_s),
    text: points.map((point) => plain(point.name).replace("\n", "<br>")),
    customdata: points.map((point) => [point.row ?? null, point.headroom ?? null]),
    hovertemplate: "%{text}<br>%{y:.4g} s, %{x:.1f} GiB<extra></extra>",
    marker,
    ...more,
  });
  const steps = { mode: "lines+markers", line: { shape: "hv", width: 1.5, color: colour("good") } };
  const traces = [
    trace("fastest with this recipe", frontier, { color: colour("good"), size: 5 }, steps),
    trace("ranked", rivals, { color: colour("accent"), size: 8 }),
    trace("picked", [ranked[row]], { color: colour("picked"), size: 15, symbol: "star" }),
  ];
  const chart = byId("frontier-chart");
  const entries = traces.toReversed().map(({ name, marker }) => [name, marker.color]);
  showLegend(chart, [...entries, ["limit", colour("bad"), "dotted"]]);
  const layout = {
    shapes: [limitLine("x", limit)],
    xaxis: { ticksuffix: " GiB", showticksuffix: "last", nticks: 6, rangemode: "tozero" },
    yaxis: { ticksuffix: " s" },
  };
  const plotly_click = ({ points: [{ customdata: [clicked, headroom] }] }) => {
    if (clicked !== null) actions.pick(clicked);
    else if (headroom !== null) actions.setFields({ headroom: `${headroom}` });
  };
  return draw(chart, traces, layout, { plotly_click });
}
