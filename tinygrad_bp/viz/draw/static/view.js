// What part of the drawing is in view: panning, zooming, and framing a step.
const $ = (id) => document.getElementById(id);
const [SMALLEST, READABLE, COMFORTABLE, LARGEST] = [0.85, 1.1, 1.3, 1.7]; // pixels to a point; small text has 11 points
const MARGIN = 14;
let svg, view, whole;
let homes; // where Graphviz put each card, measured before anything is added to it or moved

const scale = () => svg.getScreenCTM().a;
const centre = (box) => [box.x + box.width / 2, box.y + box.height / 2];

function around(boxes) {
  const [x, y] = [Math.min(...boxes.map((b) => b.x)), Math.min(...boxes.map((b) => b.y))];
  const [right, bottom] = [Math.max(...boxes.map((b) => b.x + b.width)), Math.max(...boxes.map((b) => b.y + b.height))];
  return { x, y, width: right - x, height: bottom - y };
}

function shape(tag, className, attributes) {
  const element = document.createElementNS(svg.namespaceURI, tag);
  for (const [key, value] of Object.entries({ class: className, ...attributes })) element.setAttribute(key, value);
  return element;
}

function showDrawing(source) {
  svg = new DOMParser().parseFromString(source, "image/svg+xml").documentElement;
  $("graph").replaceChildren(svg);
  view = svg.viewBox.baseVal;
  whole = { x: view.x, y: view.y, width: view.width, height: view.height };
  Object.assign(view, { width: svg.clientWidth, height: svg.clientHeight }); // Tiny text is measured badly.
  homes = new Map([...svg.querySelectorAll(".node")].map((node) => [node.id, node.getBBox()]));
  Object.assign(view, whole);
}

// Part of a number reads as another number, so text that the edge of its pane would cut is not shown.
function hideCutText(texts, pane) {
  const frame = pane.getBoundingClientRect();
  const crosses = (box, start, end) => [frame[start], frame[end]].some((edge) => box[start] < edge - 0.5 && box[end] > edge + 0.5);
  const boxes = [...texts].map((text) => [text, text.getBoundingClientRect()]);
  for (const [text, box] of boxes) text.classList.toggle("cut", crosses(box, "left", "right") || crosses(box, "top", "bottom"));
}

let hasMoved = false;
function viewMoved() {
  if (hasMoved) return;
  hasMoved = true;
  queueMicrotask(() => {
    hasMoved = false;
    hideCutText(svg.querySelectorAll("text"), $("graph"));
  });
}

function pan(dx, dy) {
  const pixels = scale();
  view.x -= dx / pixels;
  view.y -= dy / pixels;
  viewMoved();
}

function zoom(factor, [x, y] = centre(svg.getBoundingClientRect())) {
  if ((factor > 1 && scale() > 8) || (factor < 1 && scale() < 1 && view.width > 4 * whole.width)) return;
  const fixed = new DOMPoint(x, y).matrixTransform(svg.getScreenCTM().inverse());
  view.x = fixed.x + (view.x - fixed.x) / factor;
  view.y = fixed.y + (view.y - fixed.y) / factor;
  view.width /= factor;
  view.height /= factor;
  viewMoved();
}

function fit() {
  Object.assign(view, whole);
  viewMoved();
  if (scale() > LARGEST) zoom(LARGEST / scale());
}

function scaleToFit(box) {
  const { width, height } = svg.getBoundingClientRect();
  return Math.min((width - 2 * MARGIN) / box.width, (height - 2 * MARGIN) / box.height);
}

function onScreen(box) {
  const { a, e, f } = svg.querySelector(".graph").getScreenCTM();
  return { x: a * box.x + e, y: a * box.y + f, width: a * box.width, height: a * box.height };
}

// Make a box of the drawing readable, and put it in the middle unless it is in view already.
function bringIntoView(box) {
  const wanted = Math.min(scaleToFit(box), scale() < READABLE ? COMFORTABLE : scale());
  const [at, frame] = [onScreen(box), svg.getBoundingClientRect()];
  const isInside = (start, size) => at[start] >= frame[start] + MARGIN && at[start] + at[size] <= frame[start] + frame[size] - MARGIN;
  if (wanted === scale() && isInside("x", "width") && isInside("y", "height")) return;
  zoom(wanted / scale());
  const [[x, y], [toX, toY]] = [centre(onScreen(box)), centre(frame)];
  pan(toX - x, toY - y);
}

// Framing a step. Inputs that lie too far off to be read with their node are fetched to its side.

const labelOf = (edge) => [...$(edge.id).querySelectorAll("text")];
const NO_LABEL = { x: 0, y: 0, width: 0, height: 0 };
let fetched = new Map(); // the cards that are away from home, and where they are now

function sendHome() {
  viewMoved();
  fetched = new Map();
  svg.classList.remove("close-up");
  for (const arrow of svg.querySelectorAll(".shortcut")) arrow.remove();
  for (const element of svg.querySelectorAll(".moved")) {
    element.classList.remove("moved");
    element.removeAttribute("transform");
  }
}

function move(elements, from, to) {
  for (const element of elements) {
    element.classList.add("moved");
    element.setAttribute("transform", `translate(${to.x - from.x} ${to.y - from.y})`);
  }
}

// The inputs in a column left of the node, with their edges' labels above the arrows or, for a narrow screen, below.
function column(node, edges, beside) {
  const inputs = new Map(edges.map((edge) => [edge.from, []]));
  for (const edge of edges) {
    const texts = labelOf(edge);
    inputs.get(edge.from).push({ edge, texts, home: texts.length ? around(texts.map((t) => t.getBBox())) : NO_LABEL });
  }
  const widest = Math.max(...[...inputs.values()].flat().map((label) => label.home.width));
  const right = node.x - (beside ? widest + 60 : 30);
  const boxes = [];
  const put = (home, x, y) => boxes[boxes.push({ x, y, width: home.width, height: home.height }) - 1];
  let y = 0;
  const places = [...inputs].map(([id, labels]) => {
    const home = homes.get(id);
    const tall = labels.reduce((sum, label) => sum + label.home.height + 4, 0);
    const card = put(home, right - home.width, y + (beside ? Math.max(0, tall - home.height / 2) : 0));
    y = beside ? centre(card)[1] - tall : y + home.height + 4;
    for (const label of labels) {
      label.at = put(label.home, beside ? right + 10 : right - label.home.width, y);
      y += label.home.height + 4;
    }
    y = Math.max(y, card.y + card.height) + 12;
    return { id, card, labels };
  });
  for (const box of boxes) box.y += centre(node)[1] - (y - 12) / 2;
  return { places, bend: beside ? node.x - 44 : right, box: around([node, ...boxes]) };
}

function fetchInputs(node, { places, bend }) {
  svg.classList.add("close-up");
  places.forEach(({ id, card, labels }, n) => {
    move([$(id)], homes.get(id), card);
    fetched.set(id, card);
    const [x, y, toY] = [card.x + card.width, centre(card)[1], node.y + (node.height * (n + 1)) / (places.length + 1)];
    const d = `M${x} ${y}H${bend}C${bend + 16} ${y} ${node.x - 26} ${toY} ${node.x - 10} ${toY}h6m-6 -4l6 4l-6 4`;
    $(labels[0].edge.id).prepend(shape("path", "shortcut", { d }));
    for (const { texts, home, at } of labels) move(texts, home, at);
  });
}

function frameStep(id, edges) {
  const node = homes.get(id);
  const inPlace = around([node, ...edges.flatMap((edge) => [homes.get(edge.from), $(edge.id).getBBox()])]);
  if (scaleToFit(inPlace) >= READABLE || !edges.length) return bringIntoView(inPlace);
  const [wide, narrow] = [column(node, edges, true), column(node, edges, false)];
  const best = scaleToFit(wide.box) >= Math.min(READABLE, scaleToFit(narrow.box)) ? wide : narrow;
  // With no room to read its inputs, the node is shown alone. The panel has their numbers.
  if (Math.max(scaleToFit(best.box), scaleToFit(inPlace)) < SMALLEST) return bringIntoView(node);
  if (scaleToFit(best.box) <= scaleToFit(inPlace)) return bringIntoView(inPlace);
  fetchInputs(node, best);
  bringIntoView(best.box);
}

// Cards that cannot be read where they are, set side by side: as many as there is room for.
function frameCards(ids) {
  const inPlace = around(ids.map((id) => homes.get(id)));
  if (scaleToFit(inPlace) >= READABLE) return bringIntoView(inPlace);
  const pane = svg.getBoundingClientRect();
  let [x, y, bottom] = [0, 0, 0];
  for (const id of ids) {
    const { width, height } = homes.get(id);
    if (x && (x + width) * READABLE > pane.width - 2 * MARGIN) [x, y] = [0, bottom + MARGIN];
    if (fetched.size && (y + height) * READABLE > pane.height - 2 * MARGIN) break;
    fetched.set(id, { x, y, width, height });
    move([$(id)], homes.get(id), fetched.get(id));
    [x, bottom] = [x + width + MARGIN, Math.max(bottom, y + height)];
  }
  svg.classList.add("close-up");
  bringIntoView(around([...fetched.values()]));
}

function reveal(id) {
  if (svg.classList.contains("close-up") && !$(id).matches(".current, .moved")) sendHome();
  bringIntoView(fetched.get(id) ?? homes.get(id));
}

// One pointer pans. Two pan by their middle, and zoom by their distance.

const pointers = new Map();
let dragged = 0;
function grip() {
  const [a, b = a] = pointers.values();
  return { x: (a.clientX + b.clientX) / 2, y: (a.clientY + b.clientY) / 2, span: Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY) };
}
$("graph").addEventListener("pointerdown", (event) => {
  if (event.isPrimary) pointers.clear();
  if (!pointers.size) dragged = 0;
  pointers.set(event.pointerId, event);
});
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, (event) => pointers.delete(event.pointerId));
addEventListener("pointermove", (event) => {
  if (!pointers.has(event.pointerId)) return;
  const before = grip();
  pointers.set(event.pointerId, event);
  const now = grip();
  pan(now.x - before.x, now.y - before.y);
  if (before.span && now.span) zoom(now.span / before.span, [now.x, now.y]);
  dragged += Math.hypot(now.x - before.x, now.y - before.y);
});
$("graph").addEventListener("wheel", (event) => {
  if (window !== top && !event.ctrlKey) return; // In a notebook, the wheel scrolls the notebook.
  event.preventDefault();
  zoom(Math.exp(-event.deltaY / 400), [event.clientX, event.clientY]);
}, { passive: false });
