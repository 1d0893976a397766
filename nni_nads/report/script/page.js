// Ties the controls to the state, and shows it.
function showRate() {
  const index = rateIndex(state.rate);
  [threshold, heatThreshold] = [data.thresholds[index], data.heats[index]];
  for (const part of document.querySelectorAll("[data-rate]")) part.hidden = Number(part.dataset.rate) !== index;
  for (const item of readable) {
    item.row.classList.toggle("flagged", isFlagged(item));
    item.row.querySelector(".says").textContent = isFlagged(item) ? "flagged" : "normal";
  }
  [...items, ...suspects].filter((item) => item.card).forEach(showCard);
}

function showAll() {
  for (const id of ["rate", "search", "only"]) if (byId(id)) byId(id).value = state[id];
  loadMarks();
  showRate();
  showMarks();
  if (!items.length) return;
  showCards();
  sortTable();
  filterTable();
}

function setUpItems() {
  byId("cards").replaceChildren(); // those for a reader without scripts
  byId("more").onclick = moreCards;
  byId("more-rows").onclick = moreRows;
  for (const item of items) opens(item.row, item, () => matching);
  for (const button of byId("items").tHead.querySelectorAll("button")) {
    button.onclick = () => {
      remember({ sort: button.textContent, sign: state.sort === button.textContent ? -state.sign : 1 });
      sortTable();
      filterTable();
    };
  }
  byId("search").oninput = byId("only").onchange = ({ target }) => {
    remember({ [target.id]: target.value });
    filterTable();
  };
  byId("save")?.addEventListener("click", saveMarks);
}

byId("rate").onchange = () => {
  remember({ rate: byId("rate").value });
  showAll();
};
paintLegends();
for (const suspect of suspects) opens(suspect.card, suspect, () => suspects);
if (items.length) setUpItems();
showAll();
addEventListener("pageshow", (event) => event.persisted && showAll());
addEventListener("storage", () => {
  loadMarks();
  showMarks();
});
