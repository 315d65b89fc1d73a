// A table that is wider than its place is stacked, so that no column is off the edge.

function fitTables() {
  for (const frame of document.querySelectorAll(".scroll")) {
    frame.classList.remove("stacked");
    frame.classList.toggle("stacked", frame.scrollWidth > frame.clientWidth);
  }
}

addEventListener("resize", fitTables);
addEventListener("toggle", fitTables, { capture: true });
fitTables();
