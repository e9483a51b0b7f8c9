// Joins the views, the header and the keys.
//
// A view has `open` and `draw`. One that shows images also has some of `wanted`, `give`, `agree`,
// `move`, `enlarge` and `undone`.

import { drawClasses, forgetDigits, pressDigit, setUpClasses } from "./classes.js";
import { classesView, finishView } from "./forms.js";
import { gridView } from "./grid.js";
import { $, counted, figures, tabs } from "./parts.js";
import { ask, change, poll, refresh, say, server } from "./server.js";
import { checkView, queueView } from "./single.js";

const about = await ask("about");
const views = {
  Label: queueView(open),
  Guesses: gridView("guesses", "Guesses come for images with no label, once two classes have an example."),
  Groups: gridView("groups", "No image is waiting for a label."),
  Labelled: gridView("labelled", "Nothing has a label yet."),
  Check: checkView(),
  Classes: classesView(),
  Finish: finishView(about),
};
const names = Object.keys(views);
let view;

function open(name) {
  view = views[name];
  history.replaceState(null, "", `#${name}`);
  tabs(names, name, open);
  say("");
  view.open();
  $("#view").focus();
  $("#view").scrollTop = 0;
  $("#classes").hidden = $("#finding").hidden = $("#clear").hidden = $(".keys").hidden = !view.give;
  draw();
}

function draw() {
  const { images, own, accepted, encoded, undo, redo, problems } = server.state;
  $("#counts").textContent = `${figures(own)} of ${figures(images)} labelled${accepted ? `, ${figures(accepted)} accepted` : ""}`;
  $("#undo").disabled = !undo;
  $("#redo").disabled = !redo;
  $("#encoding").hidden = encoded[0] >= encoded[1];
  $("#encoding span").textContent = `Encoding: ${figures(encoded[0])} of ${figures(encoded[1])}`;
  Object.assign($("#encoding progress"), { max: encoded[1] || 1, value: encoded[0] });
  $("#problems").textContent = server.gone || problems.join(" ");
  drawClasses();
  view.draw();
}

async function takeBack(path) {
  const answer = await change(path);
  if (!answer) return;
  say(`${path === "undo" ? "Undone" : "Redone"}: ${counted(answer.images.length, "label")}.`);
  view.undone?.(answer.images);
}

function turn(steps) {
  open(names.at((names.findIndex((name) => views[name] === view) + steps) % names.length));
}

function actionOf(event) {
  const { key, shiftKey, target } = event;
  const isTyping = target.matches("input") && target.value !== target.defaultValue;
  if ((event.ctrlKey || event.metaKey) && !event.altKey) {
    const path = { z: shiftKey ? "redo" : "undo", y: "redo" }[key.toLowerCase()];
    return path && !isTyping && (() => takeBack(path));
  }
  if (target.matches("input")) return key === "Escape" && !target.closest("footer") && (() => $("#view").focus());
  if (target.matches("button") && ["Enter", " "].includes(key)) return;
  const anywhere = { "[": () => turn(-1), "]": () => turn(1), "+": () => $("#new").focus() }[key];
  if (anywhere || !view.give || event.altKey) return anywhere;
  if (key.startsWith("Arrow")) return () => view.move?.(key, shiftKey);
  if (/^[0-9]$/.test(key)) return () => pressDigit(key);
  if (/^\p{L}$/u.test(key)) $("#find").focus(); // The letter then goes into that box.
  return {
    Enter: () => view.agree?.(),
    Delete: () => view.give(""),
    Backspace: () => view.give(""),
    " ": () => view.enlarge(),
    "/": () => $("#find").focus(),
  }[key];
}

function pressed(event) {
  if ($("dialog")) return;
  if (!/^([0-9]|Shift)$/.test(event.key)) forgetDigits();
  const action = actionOf(event);
  if (!action) return;
  event.preventDefault();
  // A key that is held down would label images faster than they can be seen.
  if (!event.repeat || event.key.startsWith("Arrow")) action();
}

while (!server.state) await refresh();
document.title = `Label ${about.name}`;
setUpClasses((name) => view.give?.(name));
$("#clear").onclick = () => view.give("");
$("#undo").onclick = () => takeBack("undo");
$("#redo").onclick = () => takeBack("redo");
// After a click, Enter should agree with the guess, and not press that button again.
$("body").onmousedown = (event) => event.target.matches("button") && event.preventDefault();
document.addEventListener("keydown", pressed);
server.wanted = () => view.wanted?.() ?? [];
server.onchange = draw;
open(names.find((name) => location.hash === `#${name}`) ?? names[0]);
if (!server.state.classes.length) $("#new").focus();
poll();
