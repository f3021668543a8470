/** @file The Status page: the model, the engine, recent bills, and disk usage. */

import { ConsoleError, callApi } from "../api.js";
import { createElement, setChildren } from "../dom.js";
import { navigateAfter } from "../navigation.js";
import { formatBytes, formatDateTime, formatPercent } from "../text.js";
import {
  applyCheckedChange,
  openDialog,
  renderBulletList,
  renderButton,
  renderDaemonMessage,
  renderError,
  renderHint,
  renderNotice,
  renderPageHeader,
} from "../ui.js";

/** The delay between one response and the next request, while the page is visible. */
const POLL_INTERVAL_MS = 2000;
/** After this long with no response, the last status is no longer shown. GetStatus takes milliseconds. */
const UNRESPONSIVE_AFTER_MS = 2500;
/** The product name of each value of Status.backend (operator.proto). @type {Record<string, string>} */
const BACKEND_NAMES = { tensorrt: "TensorRT", openvino: "OpenVINO" };

/** Return the Status page, which polls the daemon until `signal` aborts. @type {PageRenderer} */
export async function renderStatusPage(_query, signal) {
  const statusContainer = createElement("div.stack", null, renderHint("Asking the device…"));

  /**
   * Show `content`, unless it is what is shown: a screen reader would announce an alert again.
   * @param {Content} content
   */
  function showContent(content) {
    const { textContent, childNodes } = createElement("div", null, content);
    if (textContent !== statusContainer.textContent) statusContainer.replaceChildren(...childNodes);
  }

  async function pollStatus() {
    if (signal.aborted) return;
    if (document.hidden) setChildren(statusContainer);
    else {
      const notice = renderNotice(
        "error",
        "The device is not responding. It may be frozen, or the network may be down.",
      );
      const timer = setTimeout(showContent, UNRESPONSIVE_AFTER_MS, notice);
      showContent(await callApi("GetStatus").then(renderStatus, renderError));
      clearTimeout(timer);
    }
    setTimeout(pollStatus, POLL_INTERVAL_MS);
  }

  pollStatus();
  const purgeButton = renderButton("text-danger", "Erase removed photos", openPurgeDialog);
  return [
    renderPageHeader("Status"),
    createElement("div.stack", null, statusContainer, createElement("div.row", null, purgeButton)),
  ];
}

/** Open the confirmation dialog of a purge, which lists what it erases. */
async function openPurgeDialog() {
  const fetchSummary = async () => (await callApi("Purge", { dry_run: true })).summary;
  const [summary, status] = await Promise.all([fetchSummary(), callApi("GetStatus")]);
  const { decision_image_days: decisionImageDays } = status;

  async function checkSummary() {
    if ((await fetchSummary()) === summary) return;
    throw new ConsoleError("EDIT_CONFLICT", "nothing was erased, as this list has changed. Cancel, and open it again");
  }

  const [erasedText, residualText] = summary.replace(/^purged /, "").split(/; (?=their image data remains [^;]*$)/);
  openDialog({
    title: "Erase removed photos?",
    body: [
      renderHint(
        "Photos that were deleted, forgotten or undone are stored so that the history can bring them back. This erases for good:",
      ),
      renderBulletList([
        ...erasedText.split(/; (?=the attributes of )|, and (?=\d+ pending)/).map(renderDaemonMessage),
        decisionImageDays && "Every photo of the decision log.",
      ]),
      residualText && renderNotice("warning", renderDaemonMessage(residualText)),
    ],
    submitText: "Erase",
    submitVariant: "danger",
    async onSubmit() {
      const { residuals } = await navigateAfter(applyCheckedChange("Purge", {}, checkSummary));
      const body = renderBulletList(residuals.map(({ description }) => renderDaemonMessage(description)));
      if (residuals.length) openDialog({ title: "Still stored", body, cancelText: "Close" });
    },
  });
}

/**
 * Return a card that lists the `fields` whose value is defined.
 * @param {string} title
 * @param {Record<string, string | number | undefined>} fields
 * @param {Content} [footer]
 */
function renderStatusCard(title, fields, footer) {
  const rows = Object.entries(fields).map(
    ([name, value]) => value !== undefined && [createElement("dt", null, name), createElement("dd", null, `${value}`)],
  );
  return createElement(
    "section.card.stack",
    null,
    createElement("h2", null, title),
    createElement("dl", null, rows),
    footer,
  );
}

/**
 * Return `count`, and its `share` that is `adjective` if there is one.
 * @param {number} count
 * @param {number | undefined} share
 * @param {string} adjective
 */
const formatShare = (count, share, adjective) =>
  count.toLocaleString("en") + (share === undefined ? "" : `, ${formatPercent(share)} ${adjective}`);

/** Return the warnings and the cards of a Status message. @param {Api.Status} status */
function renderStatus(status) {
  const { warnings, classify_milliseconds: latencyMs } = status;
  const [storageBytes, budgetBytes] = [status.storage_bytes, status.storage_budget_bytes].map(Number);
  const storageMeter = createElement("meter", { value: storageBytes / budgetBytes, "aria-label": "Storage in use" });
  return [
    warnings.length
      ? warnings.map((warning) => renderNotice("warning", renderDaemonMessage(warning)))
      : renderNotice("success", "The device is serving, with no warnings."),
    createElement(
      "div.status-grid",
      null,
      renderStatusCard("Today and yesterday", {
        Bills: formatShare(status.recent_bills, status.flagged_share, "flagged"),
        Items: formatShare(status.recent_items, status.unknown_share, "unknown"),
        "Default menu": status.default_menu || "All classes",
      }),
      renderStatusCard("Model", {
        Network: status.model,
        Release: `${status.release || "0, unsigned"}${status.on_trial ? ", on trial" : ""}`,
        "Staged release": status.staged_release,
        Learner: status.learner,
        Plateful: status.version,
      }),
      renderStatusCard("Engine", {
        Device: status.device_name,
        Runtime: `${BACKEND_NAMES[status.backend] ?? status.backend}, ${status.precision}`,
        Hardware: status.device,
        Detector: status.detector_state,
        Latency: latencyMs === undefined ? "No photo yet" : `${latencyMs.toFixed(0)} ms, median`,
        Started: formatDateTime(status.started),
      }),
      renderStatusCard(
        "Disk",
        {
          Classes: status.classes.toLocaleString("en"),
          Photos: status.samples.toLocaleString("en"),
          Storage: `${formatBytes(storageBytes)} of ${formatBytes(budgetBytes)}`,
          "Free on disk": formatBytes(Number(status.free_disk_bytes)),
        },
        storageMeter,
      ),
    ),
  ];
}
