// Gradio provides `element`, `upload` and `trigger`. The server hears of every file, even one that is not sent.
element.addEventListener("click", ({ target }) => {
  if (target.matches("button")) element.querySelector("input").click();
});
element.addEventListener("change", async ({ target: input }) => {
  const [file] = input.files;
  if (!file) return;
  const button = element.querySelector("button");
  const label = button.textContent;
  let path = "";
  Object.assign(button, { disabled: true, textContent: "Uploading…" });
  try {
    // The cache files an upload by its content and its name, so this name makes it this visitor's alone.
    const name = crypto.getRandomValues(new Uint32Array(4)).join("-");
    if (file.size <= input.dataset.maxBytes) ({ path } = await upload(new File([file], name)));
  } finally {
    Object.assign(button, { disabled: false, textContent: label });
    input.value = "";
    trigger("upload", { name: file.name, size: file.size, path });
  }
});
