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

let cardCount = data.cardsAtOnce;

// What is flagged gets its card without asking, so that a print leaves none of it out.
function showCards() {
  const flagged = readable.filter(isFlagged).length;
  cardCount = Math.min(readable.length, Math.max(cardCount, Math.min(flagged, data.mostCardsUnasked)));
  for (const item of readable.slice(0, cardCount).filter((item) => !item.card)) {
    byId("cards").append((item.card = element("figure")));
    opens(item.card, item, () => readable);
    showCard(item);
  }
  byId("card-count").textContent =
    `Showing ${cardCount} of ${readable.length}, with ${Math.min(cardCount, flagged)} of the ${flagged} flagged.`;
  byId("more").hidden = cardCount === readable.length;
}

function moreCards() {
  cardCount += data.cardsAtOnce;
  showCards();
}
