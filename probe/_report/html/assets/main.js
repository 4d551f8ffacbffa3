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
const shownPlots = await Promise.all(plotsToShow.map(([plot, host]) => Bokeh.Plotting.show(plot, host)));
// Bokeh only draws. The pointer and the keys go to the elements around its plots.
for (const { el } of shownPlots) el.inert = true;
remember();
document.body.removeAttribute("aria-busy");
