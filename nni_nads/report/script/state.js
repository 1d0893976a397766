// What the page shows follows from `data`, `state` and the marks, and never from a control: a
// browser restores controls by their position, which sorting changes.
// Names are only ever read and written as `textContent`, so none can become markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const items = [...document.querySelectorAll("#items tbody tr")].map((row, k) => ({
  ...data.items[k],
  row,
  name: row.cells[0].textContent,
}));

// It lives in the history, so that Back and a reload find the page as it was left.
const state = {
  id: data.id,
  rate: byId("rate").querySelector("[selected]").value,
  search: "",
  only: "all",
  sort: "score",
  sign: -1,
};
const rateIndex = (rate) => [...byId("rate").options].findIndex((option) => option.value === rate);
// The file may have been written again since.
if (history.state?.id === data.id && rateIndex(history.state.rate) >= 0) Object.assign(state, history.state);
delete state.isViewing; // a reload closes the large view

function remember(changes) {
  history.replaceState(Object.assign(state, changes), "");
}

let threshold, heatThreshold; // at the chosen rate

const isFlagged = (item) => item.score !== null && item.score > threshold;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function says(item) {
  const cell = (name) => item.row?.querySelector(name).textContent;
  if (item.score === null) return cell(".says") ?? "";
  const verdict = isFlagged(item) ? `Flagged${item.cause ? ` (${item.cause})` : ""}` : "Not flagged";
  const p = item.row ? `, p\u00a0=\u00a0${cell(".p")}` : "";
  const kind = data.kinds > 1 && item.kind ? `, kind\u00a0${item.kind}` : "";
  return `${verdict}: score ${cell(".score") ?? item.score.toPrecision(4)}${p}${kind}`;
}
