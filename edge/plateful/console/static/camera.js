/** @file Capture of frames from the camera. */

import { ConsoleError } from "./api.js";
import { createElement, createIcon, setChildren } from "./dom.js";
import { loadJpeg } from "./images.js";
import { openDialog, renderButton } from "./ui.js";

/** @import {LoadedImage} from "./images.js" */
/** @typedef {Awaited<ReturnType<typeof openCamera>>} Camera */

/** In pixels. images.py applies the same limit to uploaded files. */
const MAX_LONG_SIDE = 1600;

/**
 * Messages by the name of the DOMException that getUserMedia throws.
 * @type {Record<string, string>}
 */
const CAMERA_ERROR_MESSAGES = {
  NotAllowedError: "the browser denied access to the camera. Allow it in this site's settings",
  NotFoundError: "no camera was found. Connect one",
};

/**
 * Return an open camera, preferably the rear one.
 * @throws {ConsoleError}
 */
export async function openCamera() {
  const constraints = { video: { facingMode: "environment", width: 1280, height: 960 } };
  const stream = await navigator.mediaDevices.getUserMedia(constraints).catch((error) => {
    const message = CAMERA_ERROR_MESSAGES[error.name] ?? "the camera failed to start. Close other programs that use it";
    throw new ConsoleError("CAMERA_UNAVAILABLE", `${message}, or choose a photo instead`);
  });
  const video = createElement("video", {
    srcObject: stream,
    muted: true,
    playsInline: true,
    autoplay: true,
    "aria-label": "Camera",
  });
  // At "loadeddata", Chromium can still draw a black frame.
  const firstFrameLoaded = new Promise((resolve) => video.addEventListener("timeupdate", resolve, { once: true }));
  return {
    video,
    close() {
      for (const track of stream.getTracks()) track.stop();
    },
    /** Return the current frame. */
    async captureFrame() {
      await firstFrameLoaded;
      if (!stream.active) throw new ConsoleError("CAMERA_UNAVAILABLE", "the camera has stopped. Start it again");
      const scale = Math.min(1, MAX_LONG_SIDE / Math.max(video.videoWidth, video.videoHeight));
      const canvas = createElement("canvas", { width: video.videoWidth * scale, height: video.videoHeight * scale });
      canvas.getContext("2d")?.drawImage(video, 0, 0, canvas.width, canvas.height);
      /** @type {Blob | null} */
      const jpeg = await new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", 0.9));
      if (!jpeg) throw new ConsoleError("CAMERA_UNAVAILABLE", "the camera gave no frame. Try again");
      return loadJpeg(jpeg);
    },
  };
}

/**
 * Open a dialog that captures frames, unless `signal` aborts first.
 * @param {object} options
 * @param {string} options.title
 * @param {AbortSignal} options.signal
 * @param {(frame: LoadedImage) => Content} options.onFrame Returns a summary to show. With none, the dialog closes.
 * @param {LoadedImage} [options.guideImage] Is blended over the video, so that the view can be repeated.
 */
export async function openCameraDialog({ title, signal, onFrame, guideImage }) {
  const camera = await openCamera();
  if (signal.aborted) return camera.close();
  const summaryElement = createElement("div.captured-frames", { role: "status" });
  const captureButton = renderButton("primary.large", [createIcon("camera"), "Take photo"], async () => {
    const summary = onFrame(await camera.captureFrame());
    if (!summary) return dialog.close();
    camera.video.animate({ opacity: [0.2, 1] }, 250);
    setChildren(summaryElement, summary);
  });
  const guide = guideImage && createElement("img", { src: guideImage.url, alt: "" });
  const dialog = openDialog({
    title,
    isWide: true,
    body: [createElement("div.camera-view", null, camera.video, guide), captureButton, summaryElement],
    cancelText: "Done",
  });
  dialog.addEventListener("close", camera.close);
}
