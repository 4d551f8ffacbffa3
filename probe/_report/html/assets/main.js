// Draws the page for the first time, and again for a new width.

for (const part of document.querySelectorAll(".needs-steps, .needs-tensors")) {
  part.hidden = !columnCount || (part.matches(".needs-tensors") && !tensors.length);
}

let drawnWidth = document.body.clientWidth;
addEventListener("resize", () => {
  if (drawnWidth === document.body.clientWidth) return;
  drawnWidth = document.body.clientWidth;
  redraw(["width"]);
});

await redraw();
await Promise.all(plotsToShow.map(([plot, host]) => Bokeh.Plotting.show(plot, host)));
remember();
document.body.removeAttribute("aria-busy");
