// The bar of classes: their keys, the box that finds one, and the box that adds one.

import { $, button, element, figures, small } from "./parts.js";
import { change, say, server } from "./server.js";

const folded = (name) => name.normalize("NFKD").replace(/\p{M}/gu, "").trim().toLowerCase();
let give = () => {};
let drawn = "";
let digits = "";
let highlighted = 0;

// No key is the start of another, so a new class never changes what a key does.
export function keyOf(place) {
  if (place < 9) return String(place + 1);
  return place < 99 ? `0${place + 1}` : "";
}

export function pressDigit(digit) {
  digits += digit;
  if (digits[0] === "0" && digits.length < 3) return say(`${digits}…`);
  const found = server.state.classes.find((_, place) => keyOf(place) === digits);
  const key = digits;
  digits = "";
  if (found?.name) give(found.name);
  else say(`No class has the key ${key}.`, true);
}

export function forgetDigits() {
  digits = "";
}

// The very name first, then those that start with what was typed, then those that hold it.
function matches() {
  const typed = folded($("#find").value);
  const rank = (name) => (folded(name) === typed ? 0 : folded(name).startsWith(typed) ? 1 : 2);
  const names = server.state.classes.map(({ name }) => name);
  return names.filter((name) => name && folded(name).includes(typed)).sort((a, b) => rank(a) - rank(b));
}

function chip({ name }, place) {
  // The second click of a double click would label the next image, unseen.
  const click = (event) => event.detail < 2 && choose(name);
  const made = button("", click, { value: name, tabIndex: -1, onmousedown: (event) => event.preventDefault() });
  made.append(element("kbd", {}, keyOf(place)), name, " ", small(""));
  return made;
}

export function drawClasses() {
  const classes = server.state.classes;
  const names = JSON.stringify(classes.map(({ name }) => name));
  if (names !== drawn) $("#classes").replaceChildren(...classes.map(chip));
  drawn = names;
  const found = matches();
  const first = $("#find").value.trim() && found[highlighted % found.length];
  classes.forEach(({ name, size }, place) => {
    const made = $("#classes").children[place];
    made.hidden = !found.includes(name);
    made.lastChild.textContent = figures(size);
    made.classList.toggle("primary", Boolean(name) && name === first);
  });
  $("#classes .primary")?.scrollIntoView({ block: "nearest" });
}

function leave() {
  $("#find").value = $("#new").value = "";
  highlighted = 0;
  ($("figure.selected") ?? $("#view")).focus({ preventScroll: true });
  drawClasses();
}

function choose(name) {
  leave();
  give(name);
}

async function add(name) {
  leave();
  if (!name.trim()) return;
  $("#new").focus();
  if (await change("add", { name })) say(`Added ${name.trim()}. Add another, or press Esc to label.`);
}

export function setUpClasses(giving) {
  give = giving;
  $("#find").oninput = () => ((highlighted = 0), drawClasses());
  $("#finding").onsubmit = (event) => {
    event.preventDefault();
    const found = matches();
    const typed = $("#find").value.trim();
    if (typed && found.length) return choose(found[highlighted % found.length]);
    leave();
    if (!typed) return;
    $("#new").value = typed;
    $("#new").focus();
    say(`No class has "${typed}" in its name. Enter adds it as a class, and Esc does not.`, true);
  };
  $("#adding").onsubmit = (event) => (event.preventDefault(), add($("#new").value));
  $(".boxes").onkeydown = (event) => {
    const steps = { ArrowDown: 1, ArrowUp: matches().length - 1 }[event.key];
    if (event.key === "Escape") leave();
    if (event.target !== $("#find") || !(steps > 0)) return;
    event.preventDefault();
    highlighted += steps;
    drawClasses();
  };
}
