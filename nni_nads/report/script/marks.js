// "good" or "defective", by the photo's hash and path. A mark is a fact about a photo, so the
// browser keeps it for every report that shows that photo.
const STORE = "nads-marks";
const MARK_KEYS = { g: "good", d: "defective" };
let marks = {};
let areKept = true;

const keyOf = (item) => `${item.digest} ${item.path}`;
const markOf = (item) => marks[keyOf(item)];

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
  if (markOf(item) === mark) delete marks[keyOf(item)];
  else marks[keyOf(item)] = mark;
  withStorage((storage) => storage.setItem(STORE, JSON.stringify(marks)));
  showMarks();
}

function markByKey(item, event) {
  const mark = MARK_KEYS[event.key.toLowerCase()];
  if (mark && !event.repeat) toggleMark(item, mark);
}

// The pair of buttons of a row, a card or the large view.
function marker(item) {
  if (!item.path) return "";
  const onclick = ({ target }) => {
    target.blur(); // or Space would press it again
    toggleMark(item, target.value);
  };
  const buttons = Object.values(MARK_KEYS).map((value) => element("button", { value, tabIndex: -1, onclick }, value));
  const made = element("span", { className: "marker", item }, ...buttons);
  showMark(made);
  return made;
}

function showMark(pair) {
  for (const button of pair.children) {
    const isPressed = String(markOf(pair.item) === button.value);
    if (button.ariaPressed !== isPressed) button.ariaPressed = isPressed;
  }
}

// A photo that is in two sets is one photo.
const markedPhotos = () =>
  [...new Map(items.filter(markOf).map((item) => [item.path, item])).values()];

function showMarks() {
  if (!byId("save")) return;
  document.querySelectorAll(".marker").forEach(showMark);
  const marked = markedPhotos();
  const [good, bad] = Object.values(MARK_KEYS).map((mark) => marked.filter((item) => markOf(item) === mark));
  byId("marked").textContent =
    `Marked good: ${good.length} (${good.filter(isFlagged).length} flagged). ` +
    `Defective: ${bad.length} (${bad.filter((item) => !isFlagged(item)).length} missed).`;
  byId("save").disabled = !marked.length;
  byId("unkept").hidden = areKept;
}

function saveMarks() {
  const photos = markedPhotos().map((item) => ({ path: item.path, digest: item.digest, mark: markOf(item) }));
  const file = new Blob([JSON.stringify({ format: 1, photos }, null, 1)], { type: "application/json" });
  element("a", { href: URL.createObjectURL(file), download: "review.json" }).click();
}
