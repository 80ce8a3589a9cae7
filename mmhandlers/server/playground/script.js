// What comes from the model, the server or a file name is only ever set as text, never as markup.
"use strict";
const $ = (id) => document.getElementById(id);
const FILE = crypto.getRandomValues(new Uint32Array(4)).join("-"); // stands for a file's content in a body
let model = null;
let chosen = []; // {file, figure, url}
let running = null;

const headers = () => ($("key").value ? { Authorization: `Bearer ${$("key").value}` } : {});
const show = (id, text) => ($(id).textContent = text);

async function connect() {
  const response = await fetch("v1/models", { headers: headers() });
  if (response.status === 401) $("key-row").hidden = false;
  if (response.status === 503) setTimeout(reporting(connect), 1000);
  if (!response.ok) return show("model", response.status === 401 ? "Enter the API key." : "Loading the model…");
  model = (await response.json()).data[0];
  show("model", `${model.task} · ${model.id}`);
  const ranks = model.model_kind === "embedding";
  show("prompt-name", ranks ? "Query (with none, you get the vectors)" : "Prompt");
  show("drop-text", ranks ? "Drop images to rank here, or" : "Drop files here, or");
  $("result").classList.toggle("ranking", ranks);
  $("send").disabled = running !== null;
  $("copy").disabled = false;
}

function choose(files) {
  running?.abort();
  chosen.forEach(({ url }) => URL.revokeObjectURL(url));
  chosen = [...files].map(preview);
  $("files").replaceChildren(...chosen.map(({ figure }) => figure));
  for (const id of ["answer", "warnings", "curl", "status"]) show(id, "");
}

function preview(file) {
  const figure = document.createElement("figure");
  const caption = document.createElement("figcaption");
  const url = URL.createObjectURL(file);
  const tag = { image: "img", audio: "audio", video: "video" }[file.type.split("/")[0]];
  if (tag || file.type === "application/pdf") {
    const view = Object.assign(document.createElement(tag ?? "iframe"), { controls: true, title: file.name });
    view.onerror = () => view.remove(); // a format that the server reads and this browser does not
    view.src = tag ? url : `${url}#navpanes=0&view=FitH`;
    figure.append(view);
  }
  caption.append(document.createElement("b"), file.name);
  figure.append(caption);
  return { file, figure, url };
}

// The route, and the body's text cut at the places where the files go, as base64.
function request() {
  const text = $("prompt").value;
  let path = "v1/chat/completions";
  let body;
  if (model.model_kind === "embedding") {
    const items = chosen.map(({ file }) => ({ [file.type.startsWith("video/") ? "video" : "image"]: FILE }));
    const ranks = text && items.length;
    path = ranks ? "v1/rerank" : "v1/embeddings";
    body = ranks ? { query: text, documents: items } : { input: items.length ? items : text };
  } else {
    const content = chosen.map(() => ({ type: "file", file: { file_data: FILE } }));
    if (text) content.push({ type: "text", text });
    body = { messages: [{ role: "user", content }], stream: true, stream_options: { include_usage: true } };
  }
  if (!text && !chosen.length) throw new Error("Drop a file or type something first.");
  return { url: new URL(path, location.href).href, texts: JSON.stringify({ ...options(), ...body }).split(FILE) };
}

function options() {
  try {
    const parsed = JSON.parse($("options").value.trim() || "{}");
    if (parsed.constructor === Object) return parsed;
  } catch {}
  throw new Error('The options should be a JSON object, such as {"max_tokens": 512}.');
}

function base64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.lastIndexOf(",") + 1));
    reader.onerror = () => reject(new Error(`Could not read ${file.name}.`));
    reader.readAsDataURL(file);
  });
}

async function send() {
  if (running || !model) return;
  const { url, texts } = request();
  const began = performance.now();
  running = new AbortController();
  [$("send").disabled, $("stop").disabled] = [true, false];
  for (const id of ["answer", "warnings"]) show(id, "");
  show("status", "Working…");
  try {
    const contents = await Promise.all(chosen.map(({ file }) => base64(file)));
    const body = new Blob(texts.flatMap((text, i) => [text, contents[i] ?? ""]), { type: "application/json" });
    const response = await fetch(url, { method: "POST", headers: headers(), body, signal: running.signal });
    const streams = response.headers.get("Content-Type")?.startsWith("text/event-stream");
    const usage = streams ? await follow(response) : take(await response.json());
    show("status", `Done: ${usage.total_tokens} tokens, ${((performance.now() - began) / 1000).toFixed(1)} s`);
  } catch (error) {
    show("status", error.name === "AbortError" ? "Stopped" : "");
    if (error.name !== "AbortError") throw error;
  } finally {
    running = null;
    [$("send").disabled, $("stop").disabled] = [false, true];
  }
}

async function follow(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let usage;
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) usage = take(JSON.parse(line.slice(6)));
  }
  if (!usage) throw new Error("The connection closed before the answer was whole.");
  return usage;
}

// Show a reply, or one piece of it.
function take(reply) {
  if (reply.error) throw new Error(reply.error.message ?? reply.error);
  if (reply.warnings) show("warnings", reply.warnings.join("\n"));
  if (reply.choices?.[0]?.delta.content) $("answer").append(reply.choices[0].delta.content);
  if (reply.data) {
    const line = ({ embedding }) => `${embedding.length} dimensions: ${embedding.slice(0, 6)}…`.replaceAll(",", ", ");
    show("answer", reply.data.map(line).join("\n"));
  }
  if (reply.results) {
    const ranked = reply.results.map(({ index, relevance_score }, place) => {
      chosen[index].figure.querySelector("b").textContent = `${place + 1}. score ${relevance_score.toFixed(3)}`;
      return chosen[index].figure;
    });
    $("files").replaceChildren(...ranked);
  }
  return reply.usage;
}

// The same request, for a POSIX shell in the folder that holds the files. The key stays out of it.
async function copyAsCurl() {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const { url, texts } = request();
  const steps = texts.flatMap((text, i) => [
    `printf %s ${quoted(text)}`,
    ...(chosen[i] ? [`base64 < ${quoted(`./${chosen[i].file.name}`)} | tr -d '\\n'`] : []),
  ]);
  const key = $("key").value ? ' -H "Authorization: Bearer $MMHANDLERS_API_KEY"' : "";
  const curl = `curl -sSN ${quoted(url)}${key} -H 'Content-Type: application/json' --data-binary @-`;
  show("curl", `{\n  ${steps.join("\n  ")}\n} | ${curl}`);
  try {
    await navigator.clipboard.writeText($("curl").textContent);
    show("status", "Copied");
  } catch {
    getSelection().selectAllChildren($("curl")); // browsers keep the clipboard from plain HTTP
    show("status", "Selected: copy it with the keyboard");
  }
}

function reporting(action) {
  return async (event) => {
    event?.preventDefault();
    show("error", "");
    try {
      await action(event);
    } catch (error) {
      show("error", error.message);
    }
  };
}

$("form").onsubmit = reporting(send);
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("form").requestSubmit();
};
$("key").oninput = reporting(connect);
$("copy").onclick = reporting(copyAsCurl);
$("stop").onclick = () => running?.abort();
$("clear").onclick = reporting(() => choose([]));
$("picker").onchange = reporting(() => {
  choose($("picker").files);
  $("picker").value = "";
});
document.ondragover = (event) => {
  event.preventDefault();
  $("drop").classList.add("over");
};
document.ondragleave = () => $("drop").classList.remove("over");
document.ondrop = reporting((event) => {
  $("drop").classList.remove("over");
  if (event.dataTransfer.files.length) choose(event.dataTransfer.files);
});
reporting(connect)();
