// The table of all items: sorting and searching.
const { compare } = new Intl.Collator(undefined, { numeric: true });
const byText = (text) => (a, b) => compare(text(a), text(b));
const byScore = (a, b) => (a.score ?? Number.MAX_VALUE) - (b.score ?? Number.MAX_VALUE);
const setOf = (item) => item.row.querySelector(".set")?.textContent ?? "";
const ORDERS = {
  item: byText((item) => item.name),
  set: byText(setOf),
  score: byScore,
  p: (a, b) => byScore(b, a),
  verdict: byText((item) => item.row.querySelector(".says").textContent),
  mark: byText((item) => markOf(item) ?? "unmarked"),
};
const FILTERS = {
  all: () => true,
  flagged: isFlagged,
  normal: (item) => item.score !== null && !isFlagged(item),
  unreadable: (item) => item.score === null,
  marked: markOf,
  unmarked: (item) => !markOf(item),
};

const ROWS_AT_ONCE = 1000; // a browser takes seconds to lay out ten times as many
let [ordered, matching, rowCount] = [items, items, ROWS_AT_ONCE];

function sortTable() {
  for (const heading of byId("items").tHead.rows[0].cells) {
    const direction = state.sign > 0 ? "ascending" : "descending";
    heading.ariaSort = heading.textContent === state.sort ? direction : null;
  }
  ordered = [...items].sort((a, b) => state.sign * (ORDERS[state.sort] ?? byScore)(a, b));
}

const plain = (text) => text.normalize().toLowerCase().replaceAll("\\", "/");

// A path may be pasted in quotes, and from a machine on which the folder lies elsewhere.
function matches(item, typed) {
  const [name, words] = [plain(item.name), plain(typed).trim().replace(/^["']|["']$/g, "")];
  if (name.includes(words) || plain(setOf(item)).includes(words)) return true;
  return words.includes("/") && (words.endsWith(`/${name}`) || plain(item.path ?? "").includes(words));
}

function filterTable() {
  matching = ordered.filter((item) => FILTERS[state.only](item) && matches(item, state.search));
  const [shown, body] = [matching.slice(0, rowCount), element("tbody")];
  byId("items").tBodies[0].remove();
  for (const item of shown) {
    item.row.querySelector(".mark")?.replaceChildren(marker(item));
    body.append(item.row);
  }
  byId("items").append(body);
  const isCut = shown.length < matching.length;
  const some = isCut ? `the first ${shown.length} of ${matching.length}` : `${shown.length} of ${items.length}`;
  const none = state.search.trim() ? `Nothing matches \u201c${state.search.trim()}\u201d` : "There are none";
  const among = state.only === "all" ? "" : ` among the ${state.only}`;
  byId("found").textContent = shown.length ? `Showing ${some}.` : `${none}${among}.`;
  byId("more-rows").hidden = !isCut;
}

function moreRows() {
  rowCount += ROWS_AT_ONCE;
  filterTable();
}
