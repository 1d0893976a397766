// "good" or "defective", by the photo's path. The browser keeps them for this report.
const STORE = `nads-marks-${data.id}`;
const MARK_KEYS = { g: "good", d: "defective" };
let marks = {};
let areKept = true;

function withStorage(use) {
  try {
    if (areKept) use(localStorage);
  } catch {
    areKept = false; // it is switched off, or full
  }
}

// Another tab may have changed them.
const loadMarks = () => withStorage((storage) => (marks = JSON.parse(storage.getItem(STORE)) ?? {}));

function toggleMark(item, mark) {
  if (!item.path) return;
  loadMarks();
  if (marks[item.path] === mark) delete marks[item.path];
  else marks[item.path] = mark;
  withStorage((storage) => storage.setItem(STORE, JSON.stringify(marks)));
  showMarks();
}

function markByKey(item, event) {
  const mark = MARK_KEYS[event.key.toLowerCase()];
  if (mark && !event.repeat && !event.ctrlKey && !event.metaKey && !event.altKey) toggleMark(item, mark);
}

// The pair of buttons of a row, a card or the large view.
function marker(item) {
  if (!item.path) return "";
  const buttons = Object.values(MARK_KEYS).map((value) =>
    element("button", { value, tabIndex: -1, onclick: () => toggleMark(item, value) }, value));
  const made = element("span", { className: "marker", item }, ...buttons);
  showMark(made);
  return made;
}

function showMark(pair) {
  for (const button of pair.children) {
    const isPressed = String(marks[pair.item.path] === button.value);
    if (button.ariaPressed !== isPressed) button.ariaPressed = isPressed;
  }
}

// A photo that is in two sets is one photo.
const markedPhotos = () =>
  [...new Map(items.filter((item) => marks[item.path]).map((item) => [item.path, item])).values()];

function showMarks() {
  if (!byId("save")) return;
  document.querySelectorAll(".marker").forEach(showMark);
  const marked = markedPhotos();
  const [good, bad] = Object.values(MARK_KEYS).map((mark) => marked.filter((item) => marks[item.path] === mark));
  byId("marked").textContent =
    `Marked good: ${good.length} (${good.filter(isFlagged).length} flagged). ` +
    `Defective: ${bad.length} (${bad.filter((item) => !isFlagged(item)).length} missed).`;
  byId("save").disabled = !marked.length;
  byId("unkept").hidden = areKept;
}

function saveMarks() {
  const photos = markedPhotos().map(({ path, digest }) => ({ path, digest, mark: marks[path] }));
  const file = new Blob([JSON.stringify({ format: 1, photos }, null, 1)], { type: "application/json" });
  element("a", { href: URL.createObjectURL(file), download: "review.json" }).click();
}
