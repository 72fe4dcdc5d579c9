// Puts the page together.

import { Api } from "./api.js";
import { Chat } from "./chat.js";
import { copyCodeIn } from "./copy.js";
import { byId } from "./dom.js";
import { ApiKey } from "./key.js";
import { Settings } from "./settings.js";

const chat = new Chat(new Api(new ApiKey(byId("key"))), new Settings(byId("settings")));

byId("new-chat").onclick = () => chat.clear();
byId("open-settings").onclick = () => byId("settings").showModal();
for (const example of byId("examples").children) {
  example.onclick = () => {
    chat.send(example.textContent);
    byId("message").focus();
  };
}
copyCodeIn(byId("turns"));
chat.connect();
