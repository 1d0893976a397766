// The grids of the most unusual items and of the suspects.
const readable = items.filter((item) => item.score !== null);
const suspects = [...byId("suspects").children].map((card, k) => ({
  ...data.suspects[k],
  card,
  image: card.querySelector("img")?.src,
}));

function showCard(item) {
  const canvas = item.image ? element("canvas") : "";
  const name = element("span", { className: "name" }, item.name);
  item.card.className = isFlagged(item) ? "card flagged" : "card";
  item.card.replaceChildren(canvas, element("figcaption", {}, name, element("br"), says(item)), marker(item));
  if (item.image) draw(canvas, item, () => 320);
}

function moreCards() {
  const left = readable.filter((item) => !item.card);
  for (const item of left.slice(0, data.cardsAtOnce)) {
    byId("cards").append((item.card = element("figure")));
    opens(item.card, item, () => readable);
    showCard(item);
  }
  byId("more").hidden = left.length <= data.cardsAtOnce;
}
