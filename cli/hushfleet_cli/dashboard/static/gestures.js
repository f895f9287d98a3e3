// Turns the mouse, fingers and keys into the timeline's actions. Places are `clientX` values.

const SHORTEST_DRAG = 6;

export function listen(element, { point, pan, zoom, brush, select, pick }) {
  const held = new Map(); // where each pointer that is down was last seen
  let pressed; // where the last one went down
  let anchor; // the same, if it is selecting a range

  element.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    element.setPointerCapture(event.pointerId);
    held.set(event.pointerId, event.clientX);
    pressed = event.clientX;
    anchor = event.pointerType === "mouse" && !event.shiftKey ? event.clientX : undefined;
    point(event.clientX);
  });

  element.addEventListener("pointermove", ({ pointerId, clientX }) => {
    point(clientX);
    if (!held.has(pointerId)) return;
    const before = held.get(pointerId);
    const other = [...held].find(([id]) => id !== pointerId)?.[1];
    held.set(pointerId, clientX);
    if (anchor !== undefined) brush([anchor, clientX]);
    else if (other === undefined) pan(before - clientX);
    else if (Math.abs(clientX - other) > SHORTEST_DRAG) zoom(Math.abs((before - other) / (clientX - other)), other);
  });

  element.addEventListener("pointerup", ({ clientX }) => {
    if (Math.abs(clientX - anchor) > SHORTEST_DRAG) select([anchor, clientX]);
    else if (held.size === 1 && Math.abs(clientX - pressed) <= SHORTEST_DRAG) pick(clientX);
  });

  element.addEventListener("lostpointercapture", ({ pointerId }) => {
    held.delete(pointerId);
    anchor = undefined;
    brush();
  });

  element.addEventListener("pointerleave", ({ pointerType }) => pointerType === "mouse" && point(-Infinity));

  // A plain wheel scrolls the page. A trackpad's pinch comes as a wheel with Ctrl.
  element.addEventListener("wheel", (event) => {
    if (event.ctrlKey || event.metaKey) zoom(Math.exp(event.deltaY / 200), event.clientX);
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX);
    else return;
    event.preventDefault();
  });

  element.addEventListener("keydown", (event) => {
    const step = element.clientWidth / 5;
    const action = {
      ArrowLeft: () => pan(-step),
      ArrowRight: () => pan(step),
      "+": () => zoom(1 / 2),
      "=": () => zoom(1 / 2),
      "-": () => zoom(2),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  });
}
