"use strict";
// Names are only ever read and written as `textContent`, so none can become markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const rows = [...document.querySelectorAll("#items tbody tr")];
const items = rows.map((row, k) => ({
  ...data.items[k],
  row,
  name: row.cells[0].textContent,
  tick: row.querySelector("input"),
}));
const suspects = [...byId("suspects").children].map((card, k) => ({
  ...data.suspects[k],
  card,
  name: card.textContent,
}));
const CARDS_AT_ONCE = 24;
const SMALLEST_CANVAS = 600;

const rate = () => data.rates[byId("rate").selectedIndex];
const isFlagged = (item) => item.score !== null && item.score > rate().threshold;

function says(item) {
  if (item.score === null) return item.row?.querySelector(".says").textContent ?? "";
  const p = item.row ? `, p\u00a0=\u00a0${item.row.querySelector(".p").textContent}` : "";
  const verdict = isFlagged(item) ? `Flagged${item.cause ? ` (${item.cause})` : ""}` : "Not flagged";
  const kind = data.kinds > 1 && item.kind ? `, kind\u00a0${item.kind}` : "";
  return `${verdict}: score ${item.score.toPrecision(3)}${p}${kind}`;
}

// Pictures

function tint(share) {
  const { scale, tints } = data;
  const k = scale.findIndex((stop) => share < stop);
  if (k <= 0) return tints.at(k);
  const part = (share - scale[k - 1]) / (scale[k] - scale[k - 1]);
  return tints[k].map((value, c) => tints[k - 1][c] + part * (value - tints[k - 1][c]));
}

function loaded(source) {
  return new Promise((resolve) => {
    const image = new Image();
    image.onload = image.onerror = () => resolve(image);
    image.src = source;
  });
}

function heatLayer(heat, width, height, withHeat, withOutline, maskLevel) {
  const layer = new OffscreenCanvas(width, height);
  const context = layer.getContext("2d");
  context.drawImage(heat, 0, 0, width, height);
  const pixels = context.getImageData(0, 0, width, height);
  const levels = pixels.data.filter((_, k) => k % 4 === 0);
  const threshold = (255 * maskLevel) / data.reach;
  const yellow = Math.min(threshold, (255 * rate().heat) / data.reach);
  const tints = Array.from({ length: 256 }, (_, level) => tint(level / yellow));
  const reach = Math.ceil(Math.max(width, height) / 300);
  const isHot = (x, y) => x >= 0 && x < width && levels[y * width + x] > threshold;
  levels.forEach((level, k) => {
    const [x, y] = [k % width, Math.floor(k / width)];
    const isEdge = withOutline && level <= threshold &&
      (isHot(x - reach, y) || isHot(x + reach, y) || isHot(x, y - reach) || isHot(x, y + reach));
    if (isEdge) pixels.data.set([...data.outline, 255], 4 * k);
    else pixels.data.set(withHeat ? tints[level] : [0, 0, 0, 0], 4 * k);
  });
  context.putImageData(pixels, 0, 0);
  return layer;
}

async function draw(canvas, item, side, withHeat = true, withOutline = true) {
  const turn = (canvas.turn = {});
  const [photo, heat] = await Promise.all([loaded(item.image), item.heat && loaded(item.heat)]);
  if (canvas.turn !== turn) return;
  const zoom = side(Math.max(photo.width, photo.height)) / Math.max(photo.width, photo.height);
  const [width, height] = [photo.width, photo.height].map((own) => Math.ceil(zoom * own));
  const context = Object.assign(canvas, { width, height }).getContext("2d");
  context.imageSmoothingEnabled = zoom < 4;
  context.drawImage(photo, 0, 0, width, height);
  if (heat) {
    const level = !isFlagged(item) || item.level === null ? Infinity : (item.level ?? rate().heat);
    context.drawImage(heatLayer(heat, width, height, withHeat, withOutline, level), 0, 0);
  }
}

// Cards

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function showCard(item) {
  const canvas = item.image ? [element("canvas")] : [];
  const name = element("span", { className: "name", textContent: item.name });
  item.card.className = isFlagged(item) ? "card flagged" : "card";
  item.card.replaceChildren(...canvas, element("figcaption", {}, name, element("br"), says(item)));
  if (item.image) draw(canvas[0], item, () => 320);
}

function opens(target, item, among) {
  target.tabIndex = 0;
  target.onclick = (event) => {
    if (event.target.tagName !== "INPUT") view(item, among());
  };
  target.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    view(item, among());
  };
}

function moreCards() {
  const readable = items.filter((item) => item.score !== null);
  const left = readable.filter((item) => !item.card);
  for (const item of left.slice(0, CARDS_AT_ONCE)) {
    byId("cards").append((item.card = element("figure")));
    opens(item.card, item, () => readable);
    showCard(item);
  }
  byId("more").hidden = left.length <= CARDS_AT_ONCE;
}

// The large view

let viewed, viewedAmong;

function view(item, among = viewedAmong) {
  [viewed, viewedAmong] = [item, among];
  const canvas = byId("large");
  const reference = data.references[item.nearest];
  canvas.hidden = !item.image;
  if (item.image) {
    const side = (own) => Math.max(own, SMALLEST_CANVAS);
    draw(canvas, item, side, byId("heat").checked, byId("outline").checked);
  }
  byId("large-name").textContent = item.name;
  byId("large-says").textContent = says(item);
  byId("nearest").hidden = !reference;
  byId("nearest").querySelector("img")?.remove();
  byId("nearest").querySelector(".name").textContent = reference?.name;
  if (reference?.image) {
    const image = element("img", { src: reference.image, alt: "the nearest normal image" });
    image.onload = () => image.classList.toggle("sharp", image.naturalWidth < 100);
    byId("nearest").prepend(image);
  }
  byId("tick").parentElement.hidden = !item.tick;
  byId("tick").checked = item.tick?.checked;
  if (!byId("viewer").open) byId("viewer").showModal();
}

function step(by) {
  view(viewedAmong.at((viewedAmong.indexOf(viewed) + by) % viewedAmong.length));
}

byId("previous").onclick = () => step(-1);
byId("next").onclick = () => step(1);
byId("close").onclick = () => byId("viewer").close();
byId("heat").onchange = byId("outline").onchange = () => view(viewed);
byId("tick").onchange = () => viewed.tick?.click();
byId("viewer").onkeydown = (event) => {
  const keys = { arrowleft: "previous", arrowright: "next", h: "heat", o: "outline", f: "tick" };
  if (!event.ctrlKey && !event.metaKey) byId(keys[event.key.toLowerCase()])?.click();
};

// The table

let ordered = items;
const matching = () => ordered.filter((item) => !item.row.hidden);

function search() {
  const words = byId("search").value.toLowerCase();
  for (const row of rows) row.hidden = !row.textContent.toLowerCase().includes(words);
}

function sortBy(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const text = (item) => item.row.cells[heading.cellIndex].textContent;
  const number = { score: (item) => item.score ?? Number.MAX_VALUE, p: text }[heading.textContent];
  const { compare } = new Intl.Collator(undefined, { numeric: true });
  const order = number ? (a, b) => number(a) - number(b) : (a, b) => compare(text(a), text(b));
  ordered = [...items].sort((a, b) => sign * order(a, b));
  const body = element("tbody");
  byId("items").tBodies[0].remove();
  for (const item of ordered) body.append(item.row);
  byId("items").append(body);
}

// False alarms

const ticked = () => items.filter((item) => item.tick?.checked);

function countTicks() {
  byId("ticked").textContent = ticked().length;
  byId("save").disabled = !ticked().length;
}

byId("save").onclick = () => {
  const list = new Blob(ticked().map((item) => `${item.row.dataset.path}\n`), { type: "text/plain" });
  element("a", { href: URL.createObjectURL(list), download: "false-alarms.txt" }).click();
};

// The rate

function applyRate() {
  for (const item of items.filter((own) => own.score !== null)) {
    item.row.classList.toggle("flagged", isFlagged(item));
    item.row.querySelector(".says").textContent = isFlagged(item) ? "flagged" : "normal";
  }
  for (const banner of document.querySelectorAll(".verdict[data-set]")) {
    const { set, unreadable } = banner.dataset;
    const own = items.filter((item) => item.row.dataset.set === set && item.score !== null);
    if (!own.length) continue;
    const flagged = own.filter(isFlagged).length;
    const isAlarm = flagged > rate().at_most[set] || Number(unreadable);
    banner.className = `verdict ${isAlarm ? "alarm" : flagged ? "watch" : ""}`;
    banner.querySelector(".count").textContent = `${flagged} of the ${own.length}`;
    banner.querySelector(".expected").textContent = rate().expected[set];
    banner.querySelector(".at-most").textContent = rate().at_most[set];
  }
  [...items, ...suspects].filter((item) => item.card).forEach(showCard);
  if (rows.length) search();
}

const stops = data.scale.map((share, k) => {
  const [red, green, blue, alpha] = data.tints[k];
  return `rgb(${red} ${green} ${blue} / ${alpha / 255}) ${50 * share}%`;
});
for (const bar of document.querySelectorAll(".legend i")) {
  bar.style.background = `linear-gradient(to right, ${stops}), #777`;
}
for (const suspect of suspects) opens(suspect.card, suspect, () => suspects);
byId("rate").onchange = applyRate;
applyRate();
if (rows.length) {
  for (const item of items) opens(item.row, item, matching);
  for (const button of byId("items").tHead.querySelectorAll("button")) {
    button.onclick = () => sortBy(button.parentElement);
  }
  byId("search").oninput = search;
  byId("more").onclick = moreCards;
  byId("items").onchange = countTicks;
  byId("save").hidden = !items.some((item) => item.tick);
  countTicks();
  moreCards();
}
