// DOM helpers. Strings always become text nodes, so user input is never parsed as markup.

export const getElement = (id) => document.getElementById(id);

/** Scrolls `container`, and never the page, if `child` is outside its visible area. */
export function scrollToChild(container, child) {
  const [outer, inner] = [container.getBoundingClientRect(), child.getBoundingClientRect()];
  if (inner.bottom < outer.top || inner.top > outer.bottom) {
    container.scrollTop += inner.top - outer.top - outer.height / 2;
  }
}

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}
