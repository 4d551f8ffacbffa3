// Going from a finding to its step and tensor.

const STEPS_AROUND = 80;

async function goToFinding(number) {
  const { step, tensors: [tensor = state.tensor] } = data.findings[number];
  const range = step === null ? wholeRun : rangeAround(step, STEPS_AROUND * stride);
  await update({ finding: number, tensor, step, range, search: "", sort: null, folded: false });
  byId("table-frame").scrollTo(0, 0);
  // A finding about the loss or the scale has no tensor.
  const hasTensor = data.findings[number].tensors.length > 0;
  byId(hasTensor ? "detail" : "steps").scrollIntoView();
  byId(hasTensor ? "history" : "curves").focus({ preventScroll: true });
}

for (const button of document.querySelectorAll("[data-finding]")) {
  button.closest(".finding").addEventListener("click", (event) => {
    const isCopying = event.target !== button && !getSelection().isCollapsed;
    if (!isCopying && !event.target.closest("a")) goToFinding(Number(button.dataset.finding));
  });
}
