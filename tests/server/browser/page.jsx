// A chat on either `useStream`. The query names the hook, the server, the graph and the thread.
import { useStream as useClassic } from "@langchain/langgraph-sdk/react";
import { useStream as useNewer } from "@langchain/react";
import { useState } from "react";
import { createRoot } from "react-dom/client";

const query = new URLSearchParams(location.search);
const approval = { decisions: [{ type: "approve" }] };

function useOptions() {
  const [threadId, setThreadId] = useState(query.get("thread"));
  const onThreadId = (id) => {
    query.set("thread", id);
    history.replaceState(null, "", `?${query}`);
    setThreadId(id);
  };
  return { apiUrl: query.get("server"), assistantId: query.get("graph"), threadId, onThreadId };
}

function Classic() {
  const stream = useClassic({ ...useOptions(), reconnectOnMount: true, fetchStateHistory: true });
  return (
    <>
      <Chat stream={stream} approve={() => stream.submit(undefined, { command: { resume: approval } })} />
      {stream.messages.length > 0 && <Branches stream={stream} />}
    </>
  );
}

// Edits the last prompt to the text in the box, regenerates the last reply, or shows another branch.
function Branches({ stream }) {
  const prompt = stream.messages.findLast((each) => each.type === "human");
  const from = (message) => ({ checkpoint: stream.getMessagesMetadata(message).firstSeenState.parent_checkpoint });
  const edit = () => {
    const content = document.querySelector("input").value;
    stream.submit({ messages: [{ type: "human", content }] }, from(prompt));
  };
  return (
    <nav>
      <button onClick={edit}>Edit</button>
      <button onClick={() => stream.submit(undefined, from(stream.messages.at(-1)))}>Regenerate</button>
      {stream.getMessagesMetadata(prompt)?.branchOptions?.map((branch, at) => (
        <button key={branch} onClick={() => stream.setBranch(branch)}>Branch {at + 1}</button>
      ))}
    </nav>
  );
}

function Newer() {
  const stream = useNewer(useOptions());
  return <Chat stream={stream} approve={() => stream.respond(approval)} />;
}

function textOf({ content }) {
  return typeof content === "string" ? content : content.map((block) => block.text ?? "").join("");
}

function Chat({ stream, approve }) {
  const send = (form) => void stream.submit({ messages: [{ type: "human", content: form.get("text") }] });
  const asked = stream.interrupt?.value?.action_requests?.[0].name;
  return (
    <main>
      <ul>{stream.messages.map((each, at) => <li key={at}>{`${each.type}: ${textOf(each)}`}</li>)}</ul>
      <output>{stream.error ? `error: ${stream.error}` : stream.isLoading ? "busy" : "idle"}</output>
      {asked && <button onClick={approve}>Approve {asked}</button>}
      <button onClick={() => stream.stop()}>Stop</button>
      <form onSubmit={(event) => (event.preventDefault(), send(new FormData(event.target)))}>
        <input name="text" />
      </form>
    </main>
  );
}

createRoot(document.getElementById("root")).render(query.get("hook") === "classic" ? <Classic /> : <Newer />);
