// No key or click changes an image that the user cannot see.

import { $ } from "./parts.js";
import { say } from "./server.js";

export function inSight(shown) {
  const [box, frame] = [shown.getBoundingClientRect(), $("#view").getBoundingClientRect()];
  const middle = (box.top + box.bottom) / 2;
  return shown.complete !== false && frame.top < middle && middle < frame.bottom;
}

// If it is out of sight, this brings it back instead.
export function mayChange(shown) {
  if (inSight(shown)) return true;
  shown.scrollIntoView({ block: "center" });
  say("Nothing was changed, since that was out of sight. Press again.", true);
  return false;
}
