// Building the page. Text only ever becomes text nodes, so no name can be taken for markup.

export const byId = (id) => document.getElementById(id);

/** Make an element from "tag.class.class". Attributes that start with -- are CSS variables. */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined || value === null || value === false) continue;
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

export function icon(name) {
  const make = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const svg = make("svg");
  svg.appendChild(make("use")).setAttribute("href", `#i-${name}`);
  return svg;
}

export const pill = (state) => h(`span.pill.${state.tone}`, {}, state.label);

/** The attribute that gives an element one of the style sheet's colours. */
export const tinted = (colour) => ({ "--tint": `var(--${colour})` });

/** Give an element these children. What is unchanged stays, with its focus and its scroll. */
export function fill(id, ...children) {
  const element = byId(id);
  mend(element, h("div", {}, ...children));
}

function mend(element, model) {
  const wanted = [...model.childNodes];
  for (const extra of [...element.childNodes].slice(wanted.length)) extra.remove();
  wanted.forEach((node, index) => {
    const old = element.childNodes[index];
    if (!old) element.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.nodeType === Node.ELEMENT_NODE && old.tagName === node.tagName) restyle(old, node);
    else old.replaceWith(node);
  });
}

function restyle(element, model) {
  for (const name of element.getAttributeNames()) {
    if (!model.hasAttribute(name)) element.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (name === "style") element.style.cssText = value; // the policy forbids the attribute
    else element.setAttribute(name, value);
  }
  mend(element, model);
}
