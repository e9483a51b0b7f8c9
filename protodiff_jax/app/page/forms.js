// The views that show no image: the list of classes, and the last steps.

import { keyOf } from "./classes.js";
import { $, button, element, small } from "./parts.js";
import { change, say, server } from "./server.js";

const JOBS = {
  accept: ["Accept", "Accept the guesses that your checks show to be right this often. The others stay for review."],
  sort: ["Sort", "Copy the images into a folder for each class. Those with no label go into _unlabeled."],
  tune: ["Tune", "Train the encoder further on your labels, and keep it in this folder. That helps where classes differ in shape."],
  save: ["Save", "Save the classifier, to label other images with predict."],
  export: ["Export", "Export it with its encoder, as a folder that needs no network. A name that ends in .onnx gives an ONNX file."],
};

function form(input, submit, ...parts) {
  const onsubmit = (event) => (event.preventDefault(), submit(input.value));
  return element("form", { className: "row", onsubmit }, ...parts);
}

export function classesView() {
  const rows = element("div", { className: "narrow" });
  let drawn = "";

  function row({ name }, place) {
    if (!name) return "";
    const input = element("input", { defaultValue: name, ariaLabel: `The name of ${name}` });
    const rename = async (to) => (await change("rename", { name, to })) && say(`${name} is now ${to}.`);
    const remove = async () => (await change("remove", { name })) && say(`Removed ${name} and its labels. Undo brings them back.`);
    // The second click of a double click would remove the class that moves up.
    const buttons = [element("button", {}, "Rename"), button("Remove", (event) => event.detail < 2 && remove())];
    return form(input, rename, element("kbd", {}, keyOf(place)), input, ...buttons);
  }

  return {
    open() {
      const help = "Change a name, and press Enter. The name of another class merges the two. The other classes keep their keys.";
      $("#view").replaceChildren(element("p", {}, help), rows);
    },

    draw() {
      const names = JSON.stringify(server.state.classes.map(({ name }) => name));
      if (names === drawn) return;
      const focused = [...rows.children].findIndex((each) => each.contains(document.activeElement));
      rows.replaceChildren(...server.state.classes.map(row));
      drawn = names;
      if (focused >= 0) (rows.children[focused] ?? rows.lastElementChild)?.querySelector("input").focus();
    },
  };
}

export function finishView(about) {
  const outcome = element("p", { id: "job", role: "status" });
  const accuracy = element("p");
  const sections = Object.entries(JOBS).map(([name, [action, help]]) => {
    const input = element("input", { id: name, value: about[name], ariaLabel: help });
    const start = (value) => (say(""), change(`job/${name}`, { value }));
    return element("section", {}, small(help), form(input, start, input, element("button", {}, action)));
  });
  const saved = element("p", {}, "Your labels are in ", element("code", {}, about.table), ".");
  const page = element("div", { className: "narrow" }, saved, accuracy, outcome, ...sections);
  return {
    open: () => $("#view").replaceChildren(page),
    draw() {
      accuracy.textContent = server.state.accuracy?.figure ?? "To know the accuracy, label some images under Check.";
      outcome.textContent = server.state.job;
      outcome.ariaBusy = server.state.busy;
    },
  };
}
