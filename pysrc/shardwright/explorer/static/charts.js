// Plotly, in the page's colours. It is large, so it loads while the first answer is worked out.

/** Otherwise Plotly measures each tick label, and the browser lays the page out for each. */
const UNMEASURED = { tickangle: 0, ticklabeloverflow: "allow" };

const loaded = new Promise((resolve) => {
  const script = Object.assign(document.createElement("script"), { src: "/plotly.js" });
  script.addEventListener("load", resolve);
  document.head.append(script);
});

const resizing = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) {
    const isStale = Math.abs(contentRect.width - target.layout.width) > 1;
    if (contentRect.width && isStale) Plotly.relayout(target, { width: contentRect.width });
  }
});

const dark = matchMedia("(prefers-color-scheme: dark)");
const styles = new Map();

/** Each is read once for a scheme, as reading makes the browser lay the page out. */
function style(property) {
  const key = `${property} ${dark.matches}`;
  if (!styles.has(key)) styles.set(key, getComputedStyle(document.body).getPropertyValue(property));
  return styles.get(key).trim();
}

export const colour = (name) => style(`--${name}`);

/** Plotly reads tags in its labels. */
export function plain(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

/** `listeners` are attached once, so they must not hold on to one answer. */
export async function draw(chart, traces, { xaxis, yaxis, ...layout }, listeners = {}) {
  await loaded;
  const axis = { ...UNMEASURED, gridcolor: colour("rule"), zeroline: false, ticklabelstandoff: 4, fixedrange: true };
  const whole = {
    width: chart.clientWidth || 400,
    height: 220,
    margin: { l: 64, r: 10, t: 6, b: 26 },
    font: { family: style("font-family"), size: 12, color: colour("muted") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    hovermode: "closest",
    showlegend: false,
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
    ...layout,
  };
  const isNew = !chart.on;
  await Plotly.react(chart, traces, whole, { displayModeBar: false, doubleClick: false, showTips: false });
  if (!isNew) return;
  for (const [event, listener] of Object.entries(listeners)) chart.on(event, listener);
  resizing.observe(chart);
}

/** Below the chart, as text that wraps. `entries` each have a name, a colour and maybe a class. */
export function showLegend(chart, entries) {
  if (!chart.nextElementSibling?.matches(".legend")) {
    chart.after(Object.assign(document.createElement("div"), { className: "legend" }));
  }
  const items = entries.map(([name, fill, kind = ""]) => {
    const item = document.createElement("span");
    item.textContent = name.replaceAll("_", " ");
    item.className = kind;
    item.style.setProperty("--swatch", fill);
    return item;
  });
  chart.nextElementSibling.replaceChildren(...items);
}
