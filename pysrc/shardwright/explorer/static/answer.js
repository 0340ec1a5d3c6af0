// The picked layout, whether it fits, how fast it is, and the notes.

import { byId, element, paragraphs, section, withCode } from "./dom.js";

export function showAnswer(answer) {
  const { roles } = answer.ranking.plans[answer.row];
  const badge = () =>
    element("span", { class: `badge ${answer.verdict}` }, answer.verdict.replaceAll("_", " "));
  const figure = ({ label, value }) =>
    element("div", {}, element("dt", {}, label), element("dd", {}, value));
  const role = roles.length ? element("span", { class: "tag" }, roles[0]) : null;
  const title = element("p", { id: "title", class: "muted small" }, answer.title, "\n", answer.subtitle);
  byId("results").classList.remove("unanswered");
  byId("summary").replaceChildren(
    element("div", { id: "verdict" }, badge(), role, title),
    element("h2", { id: "caption" }, answer.caption),
    element("dl", { id: "figures" }, answer.key_figures.map(figure)),
    ...paragraphs(answer.leading),
  );
  byId("advice").replaceChildren(...answer.sections.map(section));
  const [step, peak] = [answer.key_figures[0], answer.key_figures.at(-1)];
  byId("glance").replaceChildren(badge(), `${step.value} a step, ${peak.value}`);
  document.title = `${answer.title} · Shardwright`;
}

export function showNotes({ notes }) {
  const items = notes.map((note) => element("li", {}, withCode(note)));
  byId("notes").lastElementChild.replaceChildren(...items);
}

/** The last answer stays in place, but faded and out of reach. Null clears the message. */
export function showRefusal(problem) {
  byId("problem").textContent = problem?.message ?? "";
  if (problem) byId("glance").replaceChildren();
  for (const card of document.querySelectorAll("main .card")) card.inert = Boolean(problem);
}
