// The page's side of the server: what it last said, and changes, which are sent in their order.

import { $, element } from "./parts.js";

const POLL_MILLISECONDS = 150;
const GONE =
  "The server does not answer, so nothing more can be saved. Run the same command again, and " +
  "open the address that it prints. Your earlier labels are safe.";

// `state` is views.state. A view sets `wanted` to give the images whose cards it shows.
export const server = { state: null, gone: "", wanted: () => [], onchange: () => {} };
let sent = Promise.resolve();
let unsent = 0;
let lastWanted = "";

export const picture = (number, size = "small") => `image/${number}/${size}`;
export const reasonsOf = (card) =>
  (card.reasons ?? []).map((number) => element("img", { src: picture(number), alt: `An example of ${card.guess}` }));

export function say(text, isError = false) {
  $("#message").textContent = text;
  $("#message").className = isError ? "wrong" : "";
}

export async function ask(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, body && post).catch(() => null);
  if (!response || response.status === 403) throw new Error(GONE);
  const answer = await response.json().catch(() => ({ error: "The server failed. Its terminal says why." }));
  if (answer.error) throw new Error(answer.error);
  return answer;
}

export async function refresh() {
  const images = server.wanted();
  const since = String(images) === lastWanted ? server.state?.version : undefined;
  const wasGone = server.gone;
  try {
    const state = await ask("state", { images, since });
    server.gone = "";
    if (state.version >= (server.state?.version ?? 0)) {
      server.state = state;
      lastWanted = String(images);
    } else if (!wasGone) return;
  } catch (error) {
    server.gone = error.message;
  }
  server.onchange();
}

// Gives the server's answer once the page shows its effect, or null if nothing was changed.
export async function change(path, body = {}) {
  const answered = sent.then(() => ask(path, body));
  sent = answered.catch(() => {});
  unsent += 1;
  const answer = await answered.catch((error) => (say(`Not done. ${error.message}`, true), null));
  unsent -= 1;
  await refresh();
  return answer;
}

export async function poll() {
  await refresh();
  setTimeout(poll, POLL_MILLISECONDS * (server.gone ? 10 : 1));
}

addEventListener("beforeunload", (event) => unsent && event.preventDefault());
