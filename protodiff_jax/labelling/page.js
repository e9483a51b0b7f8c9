"use strict";
// The page's data is written by page.py. Users' text only ever becomes text nodes and attributes.
const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent);
const items = data.items;
const DIGITS = "1234567890";
const MOST_UNDONE = 200;

// The user's work: labels by item number, where "" takes a given label away; new classes; and for
// each step what it replaced.
let work = { labels: {}, classes: [], history: [], view: null };
let cards = new Map(); // From item number to figure, in the order shown.
let selected = [];

const labelOf = (number) => work.labels[number] ?? items[number].label ?? "";
const allClasses = () => [...data.classes, ...work.classes];
const numbersWhere = (test) => [...items.keys()].filter((number) => test(items[number], number));
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const folded = (name) => name.normalize("NFC").trim().toLowerCase();

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// Keeping and changing the work

function remember() {
  try {
    localStorage.setItem(data.key, JSON.stringify(work));
  } catch {
    $("#forgetful").hidden = false;
  }
}

function change(pairs, newClass) {
  const changed = pairs.filter(([number, label]) => labelOf(number) !== label);
  if (!changed.length && !newClass) return;
  const step = { before: changed.map(([number]) => [number, labelOf(number)]), newClass };
  work.history = [...work.history, step].slice(-MOST_UNDONE);
  if (newClass) work.classes.push(newClass);
  apply(changed);
}

function undo() {
  const step = work.history.pop();
  if (!step) return;
  if (step.newClass) work.classes.pop();
  apply(step.before);
  select(step.before.map(([number]) => number).filter((number) => cards.has(number)));
}

function apply(pairs) {
  for (const [number, label] of pairs) work.labels[number] = label;
  for (const [number] of pairs) if (cards.has(number)) describe(number);
  remember();
  drawBars();
}

function give(label, newClass) {
  $("#name").value = "";
  change(selected.map((number) => [number, label]), newClass);
  drawBars();
  if (label) move(1);
}

function accept(numbers) {
  const guessed = numbers.filter((number) => items[number].guess);
  change(guessed.map((number) => [number, items[number].guess]));
}

function save() {
  // A spreadsheet would run a cell that starts with one of these signs.
  const cell = (text) => `"${text.replace(/^(?='*[=+@-])/, "'").replaceAll('"', '""')}"`;
  // The column `check` tells `predict` that these images were chosen, and which were not.
  const chosen = items.some((item) => item.check !== null);
  const header = chosen ? "path,label,check\n" : "path,label\n";
  const rows = numbersWhere((_, number) => labelOf(number)).map((number) => {
    const cells = [cell(items[number].path), cell(labelOf(number))];
    if (chosen) cells.push(items[number].check ? "yes" : "");
    return `${cells.join(",")}\n`;
  });
  // Excel reads accents only after a byte-order mark.
  const mark = rows.some((row) => /[^\0-\x7f]/.test(row)) ? "\ufeff" : "";
  const href = URL.createObjectURL(new Blob([mark, header, ...rows], { type: "text/csv" }));
  element("a", { href, download: "labels.csv" }).click();
}

// Selecting and enlarging

function select(numbers, scroll = true) {
  for (const number of selected) cards.get(number)?.classList.remove("selected");
  selected = numbers;
  for (const number of selected) cards.get(number).classList.add("selected");
  const last = cards.get(selected.at(-1));
  last?.focus({ preventScroll: true });
  if (scroll) last?.scrollIntoView({ block: "nearest" });
  enlarge(!$("#enlarged").hidden);
  $("#clear").disabled = !last;
}

function move(steps) {
  const order = [...cards.keys()];
  const next = order[Math.min(Math.max(order.indexOf(selected.at(-1)) + steps, 0), order.length - 1)];
  if (next !== undefined) select([next]);
}

function clicked(number, event) {
  const order = [...cards.keys()];
  if (event.shiftKey && selected.length) {
    const [from, to] = [order.indexOf(selected[0]), order.indexOf(number)];
    const range = order.slice(Math.min(from, to), Math.max(from, to) + 1);
    select(from < to ? range : range.reverse(), false);
  } else if (event.ctrlKey || event.metaKey) {
    const others = selected.filter((other) => other !== number);
    select(others.length < selected.length ? others : [...others, number], false);
  } else select([number], false);
}

function enlarge(wanted) {
  const number = selected.at(-1);
  $("#enlarged").hidden = !wanted || number === undefined;
  if ($("#enlarged").hidden) return;
  const { picture, path, guess } = items[number];
  const label = labelOf(number) || (guess ? `${guess}?` : "no label");
  $("#enlarged img").src = picture;
  $("#enlarged span").textContent = `${path}: ${label}`;
}

// Drawing

function drawCard(number) {
  const { picture, path } = items[number];
  const zoom = () => (select([number], false), enlarge(true));
  const figure = element(
    "figure",
    { title: path, tabIndex: -1, onclick: (event) => clicked(number, event) },
    element("img", { src: picture, alt: path, loading: "lazy", ondblclick: zoom }),
    element("button", { className: "enlarge", ariaLabel: "Enlarge", tabIndex: -1, onclick: zoom }, "⤢"),
    element("figcaption"),
  );
  cards.set(number, figure);
  describe(number);
  return figure;
}

function describe(number) {
  const { path, guess, confidence, alternative, truth, typical, label: given } = items[number];
  const label = labelOf(number);
  const offer = given ? `Looks like ${guess}` : `${guess}? ${Math.floor(100 * confidence)}%`;
  const button = { className: "accept", title: "Accept", tabIndex: -1, onclick: () => accept([number]) };
  const small = (text, className = "") => element("small", { className }, text);
  const parts = [
    label && element("b", { className: "label" }, label),
    guess && (given ? label === given : !label) && element("button", button, `✓ ${offer}`),
    alternative && !label && confidence < 0.85 && small(`${guess ? "or" : "nearest:"} ${alternative}`),
    truth && truth !== guess && small(`truth: ${truth}`, "wrong"),
    typical && element("b", {}, "Most typical"),
    small(path.split("/").at(-1)),
  ];
  cards.get(number).classList.toggle("labelled", Boolean(label));
  cards.get(number).lastChild.replaceChildren(...parts.filter(Boolean));
}

function drawSection(title, numbers, size = numbers.length, examples = []) {
  const shown = numbers.filter((number) => items[number].picture);
  if (!shown.length) return null;
  const open = () => shown.filter((number) => !labelOf(number));
  const part = shown.length < size ? `${shown.length.toLocaleString("en")} of ` : "";
  const example = (number) => element("img", { src: items[number].picture, alt: items[number].path });
  const offers = shown.some((number) => items[number].guess && !items[number].label);
  return element(
    "section",
    {},
    element(
      "div",
      { className: "heading" },
      element("h2", {}, title, " ", element("small", {}, part + counted(size, "image"))),
      offers && element("button", { onclick: () => accept(open()), title: "Your own labels stay" }, "Accept all"),
      element("button", { onclick: () => select(shown, false) }, "Select all"),
    ),
    examples.length &&
      element("div", { className: "examples" }, element("small", {}, "Your examples"), ...examples.map(example)),
    element("div", { className: "grid" }, ...shown.map(drawCard)),
  );
}

function drawMatrix() {
  const [names, rows] = data.matrix;
  const cell = (count, row, column) => {
    const strength = count && 15 + (45 * count) / rows[row].reduce((sum, each) => sum + each);
    const colour = `color-mix(in srgb, var(--${row === column ? "good" : "bad"}) ${strength}%, transparent)`;
    const title = `${names[row]} labelled ${names[column]}`;
    return element("td", { title, style: `background: ${colour}` }, count && String(count));
  };
  const heads = names.map((name) => element("th", { scope: "col" }, element("span", {}, name)));
  const lines = rows.map((counts, row) =>
    element("tr", {}, element("th", { scope: "row" }, names[row]), ...counts.map((n, at) => cell(n, row, at))),
  );
  const table = element("table", {}, element("tr", {}, element("th"), ...heads), ...lines);
  const help = "A row is a true class, and a column is the label that its images were given.";
  return element("section", { className: "matrix" }, element("p", {}, help), table);
}

const views = new Map(
  [
    data.queue && [
      data.queue,
      () => [
        drawSection("Examples that may be mislabelled", numbersWhere((item) => item.label && item.guess)),
        drawSection(`${data.queue} first`, numbersWhere((item) => !item.label)),
      ],
    ],
    data.groups.length && [
      data.queue ? "By class" : "Clusters",
      () =>
        data.groups.map(([group, size]) => {
          const examples = numbersWhere((item) => item.label === group && item.picture).slice(0, 6);
          const title = data.queue ? group : `Cluster ${group}`;
          return drawSection(title, numbersWhere((item) => item.group === group), size, examples);
        }),
    ],
    ["Labelled", () => allClasses().map((name) => drawSection(name, numbersWhere((_, n) => labelOf(n) === name)))],
    data.matrix && ["Confusions", () => [drawMatrix()]],
  ].filter(Boolean),
);

function show(view) {
  work.view = views.has(view) ? view : [...views.keys()][0];
  cards = new Map();
  const sections = views.get(work.view)().filter(Boolean);
  $("#view").replaceChildren(...(sections.length ? sections : [element("section", {}, "Nothing here yet.")]));
  const open = (name) => (show(name), $("#view").scrollIntoView());
  const tab = (name) => element("button", { ariaPressed: name === work.view, onclick: () => open(name) }, name);
  $("#views").replaceChildren(...[...views.keys()].map(tab));
  select([...cards.keys()].filter((number) => !labelOf(number)).slice(0, 1), false);
  remember();
  drawBars();
}

function drawBars() {
  const sizes = new Map();
  for (const number of items.keys()) sizes.set(labelOf(number), (sizes.get(labelOf(number)) ?? 0) + 1);
  const labelled = items.length - (sizes.get("") ?? 0);
  const typed = folded($("#name").value);
  const chip = (name, index) =>
    element(
      "button",
      { value: name, hidden: !folded(name).includes(typed), onclick: () => give(name) },
      DIGITS[index] && element("kbd", {}, DIGITS[index]),
      name,
      " ",
      element("small", {}, String(sizes.get(name) ?? 0)),
    );
  $("#classes").replaceChildren(...allClasses().map(chip));
  $("#add").textContent = allClasses().some((name) => folded(name) === typed) ? "Give it" : "Add class";
  $("#progress").textContent = `${labelled.toLocaleString("en")} labelled`;
  $("#undo").disabled = !work.history.length;
  $("#save").disabled = !labelled;
  enlarge(!$("#enlarged").hidden);
}

// Keys and buttons

function pressed(event) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (event.target === $("#name")) return key === "Escape" && select(selected);
  if (event.altKey || ((event.ctrlKey || event.metaKey) && !"zs".includes(key))) return;
  if (event.target.matches("button") && ["Enter", " "].includes(key)) return;
  const grid = cards.get(selected.at(-1))?.parentElement;
  const columns = grid ? getComputedStyle(grid).gridTemplateColumns.split(" ").length : 1;
  const numbered = allClasses()[DIGITS.indexOf(key)];
  const action = {
    ArrowRight: () => move(1),
    ArrowLeft: () => move(-1),
    ArrowDown: () => move(columns),
    ArrowUp: () => move(-columns),
    Enter: () => (accept(selected.filter((number) => !labelOf(number))), move(1)),
    Delete: () => give(""),
    Backspace: () => give(""),
    Escape: () => enlarge(false),
    " ": () => enlarge($("#enlarged").hidden),
    "/": () => $("#name").focus(),
    z: undo,
    s: save,
  }[key] ?? (numbered && (() => give(numbered)));
  if (!action) return;
  event.preventDefault();
  action();
}

$("#naming").onsubmit = (event) => {
  event.preventDefault();
  const name = $("#name").value.normalize("NFC").trim();
  const alike = allClasses().filter((other) => folded(other) === folded(name));
  if (!name) $("#name").focus();
  else if (alike.length) give(alike.includes(name) ? name : alike[0]);
  else give(name, name);
};
$("#name").oninput = drawBars;
$("#clear").onclick = () => give("");
$("#close").onclick = () => (enlarge(false), select(selected));
$("#undo").onclick = undo;
$("#save").onclick = save;
document.addEventListener("keydown", pressed);
try {
  work = JSON.parse(localStorage.getItem(data.key)) ?? work;
} catch {
  $("#forgetful").hidden = false;
}
show(work.view);
