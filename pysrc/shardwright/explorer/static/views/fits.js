// A map of what fits, over batch and sequence length. It fills batch by batch, the job's own first.

import { ask } from "../api.js";
import { button, byId, element } from "../dom.js";

const WORDS = {
  tight: "tight",
  may_not_fit: "unsure",
  unlikely_to_fit: "unlikely",
  does_not_fit: "no fit",
  invalid: "no layout",
};
const LEGEND = {
  plan: "Each cell has the tokens/s/GPU of the fastest layout that fits, with the picked row's GPUs and method.",
  check: "Each cell has the tokens/s/GPU of this layout, if it fits.",
};
const HOW = "Choose a cell to plan it. This is what memory allows; the model may not support the length.";

export async function showFits({ question, answer, actions }) {
  const first = await ask("fits", question, "view");
  const { batches, lengths } = first;
  const detail = element("p", { id: "fits-detail", class: "muted" }, HOW);
  const number = (value, scope) => element("th", { scope }, value.toLocaleString("en"));
  const rows = lengths.map((length) =>
    element("tr", {}, number(length, "row"), batches.map(() => element("td"))),
  );
  const corner = element("th", {}, "length \\ batch");
  const heads = element("tr", {}, corner, batches.map((batch) => number(batch, "col")));
  const hadFocus = byId("fits").contains(document.activeElement);
  byId("fits").replaceChildren(
    element("p", {}, LEGEND[question.job.mode]),
    element("div", { class: "scrolls" }, element("table", {}, heads, rows)),
    detail,
  );

  const { global_batch: ownBatch, seq_len: ownLength } = answer.plan;
  const distance = (batch) => Math.abs(Math.log(batch / ownBatch));
  let lastRow = lengths.indexOf(ownLength);
  for (const batch of batches.toSorted((a, b) => distance(a) - distance(b))) {
    const { cells } = batch === ownBatch ? first : await ask("fits", { ...question, batch }, "view");
    cells.forEach(({ verdict, speed, words }, row) => {
      const isShown = lengths[row] === ownLength && batch === ownBatch;
      const choose = () => actions.setFields({ global_batch: `${batch}`, seq_len: `${lengths[row]}` });
      const explain = () => (detail.textContent = words);
      const cell = button([speed, WORDS[verdict]].filter(Boolean).join(", "), choose, {
        class: verdict,
        "aria-current": isShown && "true",
        onfocus: explain,
        onpointerenter: explain,
      });
      rows[row].children[batches.indexOf(batch) + 1].append(cell);
      if (isShown && hadFocus) cell.focus({ preventScroll: true });
    });
    lastRow = Math.max(lastRow, cells.findLastIndex(({ speed }) => speed));
    rows.forEach((row, at) => (row.hidden = at > lastRow + 1));
  }
}
