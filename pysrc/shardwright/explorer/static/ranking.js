// The table of layouts. Its rows are radio buttons, so the arrow keys move through them.

import { alignments, byId, element, paragraphs } from "./dom.js";

export function showRanking({ ranking, row: picked }, onPick) {
  const hadFocus = byId("ranking").contains(document.activeElement);
  const classes = alignments(ranking);
  const step = ranking.columns.indexOf("step");
  if (step >= 0) classes[step] += " step";
  const cells = (tag, texts) => texts.map((text, at) => element(tag, { class: classes[at] }, text));
  const rows = ranking.plans.map(({ caption, roles }, at) => {
    const radio = element("input", {
      type: "radio",
      name: "layout",
      "aria-label": caption,
      checked: at === picked,
      onchange: () => onPick(at),
    });
    const tags = roles.map((role) => element("span", { class: "tag" }, role));
    return element(
      "tr",
      { class: at === picked && "picked", onclick: (event) => event.target !== radio && radio.click() },
      element("td", {}, radio),
      cells("td", ranking.rows[at]),
      element("td", {}, tags),
    );
  });
  const heads = element("tr", {}, element("td"), cells("th", ranking.columns), element("td"));
  const body = element("tbody", {}, rows);
  body.prepend(rows[ranking.first]); // a recommended layout from further down than the rest
  const table = element("table", {}, element("thead", {}, heads), body);
  const before = byId("ranking").querySelector(".scrolls");
  const [left, top] = [before?.scrollLeft ?? 0, before?.scrollTop ?? 0];
  const box = element("div", { class: "scrolls" }, table);
  byId("ranking").replaceChildren(box, ...paragraphs([ranking.lines.join(" ")], "muted small"));
  box.scrollTo(left, top);
  keepInView(box, rows[picked]);
  if (hadFocus) rows[picked].querySelector("input").focus({ preventScroll: true });
}

/** Within the table alone: the page must not move as one types. */
function keepInView(box, row) {
  const lowest = row.offsetTop + row.offsetHeight - box.clientHeight;
  box.scrollTop = Math.min(Math.max(box.scrollTop, lowest), row.offsetTop - row.offsetHeight);
}
