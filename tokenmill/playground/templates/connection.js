// Gradio provides `element`. What is typed goes into the tab's history entry, which outlasts a reload, even in a frame
// that may store nothing. This listens to the document, since Gradio drops its own events while it is disconnected.
const keep = (values) => history.replaceState({ ...history.state, ...values }, "");
document.addEventListener("input", ({ target: input }) => {
  const value = { checkbox: input.checked, number: input.valueAsNumber }[input.type] ?? input.value;
  const control = input.closest(".mill-kept");
  if (control) keep({ [control.id]: value });
});

const say = (name) => element.querySelectorAll("p").forEach((line) => (line.hidden = line.dataset.when !== name));
const serverId = async () => (await (await fetch("gradio_api/app_id", { cache: "no-store" })).json()).app_id;
let first, wasLost;
const check = async () => {
  const id = await serverId().catch(() => null);
  if (!id) {
    wasLost = true;
    say("lost");
  } else if (wasLost || (first && id !== first)) {
    location.reload();
  } else if (!first) {
    first = id;
    if (history.state?.server && history.state.server !== id) say("restarted");
    keep({ server: id });
  }
};
check();
setInterval(() => document.hidden || check(), 2000);
