// The large view: one item beside the nearest normal one.
const SMALLEST_CANVAS = 600;
let viewed, viewedAmong;

// Makes a row or a card answer to the mouse and the keys.
function opens(target, item, among) {
  Object.assign(target, { tabIndex: 0, item, among });
  target.classList.add("opens");
  target.onclick = (event) => {
    if (!event.target.closest(".marker")) view(item, among());
  };
}

// The keys act on the row or card that is outlined: the one under the pointer, or if the focus has
// moved since, the one that has it.
const aim = (way) => (document.body.dataset.aim = way);
const aimedAt = () => document.querySelector(`.opens:${document.body.dataset.aim}`);
aim("focus");
addEventListener("focusin", () => aim("focus"));
for (const type of ["pointermove", "pointerup", "wheel"]) addEventListener(type, () => aim("hover"));

function view(item, among = viewedAmong) {
  [viewed, viewedAmong] = [item, among];
  const canvas = byId("large");
  const reference = data.references[item.nearest];
  canvas.hidden = !item.image;
  if (item.image) {
    const side = (length) => Math.max(length, SMALLEST_CANVAS);
    draw(canvas, item, side, byId("heat").checked, byId("outline").checked);
  }
  byId("large-name").textContent = item.name;
  byId("large-says").textContent = says(item);
  byId("large-mark").replaceChildren(marker(item));
  byId("nearest").hidden = !reference;
  byId("nearest").querySelector("img")?.remove();
  byId("nearest").querySelector(".name").textContent = reference?.name;
  if (reference?.image) {
    const image = element("img", { src: reference.image, alt: "the nearest normal image" });
    image.onload = () => image.classList.toggle("sharp", image.naturalWidth < 100);
    byId("nearest").prepend(image);
  }
  if (byId("viewer").open) return;
  byId("viewer").showModal();
  history.pushState({ ...state, isViewing: true }, ""); // so that Back closes the view, and not the page
}

function step(by) {
  view(viewedAmong.at((viewedAmong.indexOf(viewed) + by) % viewedAmong.length));
}

byId("previous").onclick = () => step(-1);
byId("next").onclick = () => step(1);
byId("close").onclick = () => byId("viewer").close();
byId("heat").onchange = byId("outline").onchange = () => view(viewed);
addEventListener("popstate", () => byId("viewer").close());
byId("viewer").onclose = () => {
  if (byId("viewer").open) return; // the event comes a frame late, and it has been opened again
  if (history.state?.isViewing) history.back();
  // Or the next key would mark the photo that the view was opened on, and not the one last seen.
  const last = document.activeElement.closest("tr") ? viewed.row : viewed.card;
  document.activeElement.blur(); // the last may lie beyond those that are shown
  last?.focus();
};
// On the document, since the focus is lost when a button that was clicked is replaced.
document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (byId("viewer").open) {
    const buttons = { arrowleft: "previous", arrowright: "next", h: "heat", o: "outline" };
    byId(buttons[event.key.toLowerCase()])?.click();
    return markByKey(viewed, event);
  }
  const [target, isEnter] = [aimedAt(), event.key === "Enter"];
  if (!target || event.target.matches(isEnter ? "input, select, button" : "input")) return;
  if (!isEnter) return markByKey(target.item, event);
  event.preventDefault();
  view(target.item, target.among());
};
