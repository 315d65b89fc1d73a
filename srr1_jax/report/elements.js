// What the charts and the episode browser share. Text enters the page only as text nodes, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const DATA = JSON.parse(byId("data").textContent);
const runClass = (index) => `run-${index % 8}${index % 16 < 8 ? "" : " dashed"}`; // there are eight colours

function filled(node, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter((child) => child != null && child !== false));
  return node;
}

const refill = (node, ...children) => (node.replaceChildren(), filled(node, {}, ...children));
const html = (tag, ...rest) => filled(document.createElement(tag), ...rest);
const svg = (tag, ...rest) => filled(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);
