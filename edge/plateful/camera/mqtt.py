"""The connection to an MQTT broker: events, availability, door messages and Home Assistant."""

import json
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from plateful.camera import home_assistant
from plateful.camera.outbox import FaultReporter
from plateful.camera.urls import parse_url, redact_urls
from plateful.errors import BadRequest, Unavailable

# These are heuristics.
_KEEPALIVE_SECONDS, _MAX_RECONNECT_SECONDS = 15, 4
_CONNECT_WAIT_SECONDS, _ACKNOWLEDGEMENT_TIMEOUT_SECONDS = 2, 15


class MqttReceiver:
    """An MQTT 5 client that publishes below `plateful/CAMERA/`, and reconnects by itself."""

    def __init__(
        self, url: str, camera_name: str, discovery_prefix: str, report_fault: FaultReporter
    ) -> None:
        self._url, self._name = parse_url(url, ("mqtt", "mqtts"), "--mqtt"), redact_urls(url)
        self._topic, self._report_fault = f"plateful/{camera_name}", report_fault
        self._retained_payloads = {f"{self._topic}/availability": "online"}
        if discovery_prefix:
            _check_topic(discovery_prefix, "--discovery-prefix")
            configs = home_assistant.build_configs(discovery_prefix, camera_name, self._topic)
            self._retained_payloads |= {topic: json.dumps(config) for topic, config in configs}
        self._subscribed_topics: list[str] = []
        self._is_connected, self._condition = threading.Event(), threading.Condition()
        self._acknowledgements: dict[int, ReasonCode] = {}
        """By message id, which is 16 bits."""
        self._in_flight: tuple[bytes, int] | None = None
        client_id = f"plateful-{secrets.token_hex(6)}"
        self._client = client = paho.Client(
            CallbackAPIVersion.VERSION2, client_id, protocol=paho.MQTTv5
        )
        if self._url.username:
            client.username_pw_set(unquote(self._url.username), unquote(self._url.password or ""))
        if self._url.scheme == "mqtts":
            client.tls_set()
        client.will_set(f"{self._topic}/availability", "offline", qos=1, retain=True)
        client.reconnect_delay_set(1, _MAX_RECONNECT_SECONDS)
        client.on_connect, client.on_publish = self._handle_connect, self._handle_acknowledgement
        client.on_disconnect = lambda *_: self._handle_failure("the connection was lost")
        client.on_connect_fail = lambda *_: self._handle_failure("no connection could be made")

    def subscribe_topic(self, topic: str, handle_payload: Callable[[str], None]) -> None:
        """Pass each message of `topic` to `handle_payload`. Call it before `connect`."""
        _check_topic(topic, "--door-topic")
        self._subscribed_topics.append(topic)
        self._client.message_callback_add(
            topic,
            lambda _client, _data, message: handle_payload(
                message.payload.decode(errors="replace")
            ),
        )

    def connect(self) -> None:
        """Start to connect, on a background thread."""
        port = self._url.port or (8883 if self._url.scheme == "mqtts" else 1883)
        self._client.connect_async(self._url.hostname or "", port, _KEEPALIVE_SECONDS)
        self._client.loop_start()

    def close(self) -> None:
        """Publish that the camera is offline, and disconnect."""
        self._client.on_disconnect = self._client.on_connect_fail = None
        if self._is_connected.is_set():
            message = self._client.publish(f"{self._topic}/availability", "offline", 1, retain=True)
            with suppress(RuntimeError):
                message.wait_for_publish(_CONNECT_WAIT_SECONDS)
        self._client.disconnect()

    def publish_state(self, state: dict[str, Any]) -> None:
        """Replace the retained summary that Home Assistant's entities read."""
        topic, payload = f"{self._topic}/state", json.dumps(state)
        with self._condition:
            self._retained_payloads[topic] = payload
        if self._is_connected.is_set():
            self._client.publish(topic, payload, retain=True)

    def deliver_event(self, body: bytes) -> None:
        """Publish `body` with QoS 1, or raise `Unavailable`.

        It is not retained, or each new subscriber would get an old bill. paho itself resends an
        unacknowledged message after it reconnects, so a retry only waits for that again.
        """
        if not self._is_connected.wait(_CONNECT_WAIT_SECONDS):
            raise Unavailable(f"there is no connection to {self._name}")
        if not self._in_flight or self._in_flight[0] != body:
            with self._condition:
                self._acknowledgements.clear()
            self._in_flight = body, self._client.publish(f"{self._topic}/events", body, 1).mid
        message_id = self._in_flight[1]
        with self._condition:
            reason = self._condition.wait_for(
                lambda: self._acknowledgements.get(message_id), _ACKNOWLEDGEMENT_TIMEOUT_SECONDS
            )
        if reason is None:
            raise Unavailable(f"{self._name} has not acknowledged an event")
        self._in_flight = None
        if reason.is_failure:
            raise Unavailable(f"{self._name} rejected an event: {reason}")

    def _handle_connect(
        self, client: paho.Client, _data: Any, _flags: Any, reason: ReasonCode, _: Any
    ) -> None:
        if reason.is_failure:
            self._handle_failure(f"it refused the connection: {reason}")
            return
        for topic in self._subscribed_topics:
            client.subscribe(topic, qos=1)
        self._is_connected.set()
        with self._condition:
            retained_payloads = list(self._retained_payloads.items())
        for topic, payload in retained_payloads:
            client.publish(topic, payload, retain=True)
        self._report_fault("mqtt_unavailable", None)

    def _handle_failure(self, cause: str) -> None:
        self._is_connected.clear()
        self._report_fault("mqtt_unavailable", f"cannot use the broker {self._name}: {cause}")

    def _handle_acknowledgement(
        self, _client: Any, _data: Any, message_id: int, reason: ReasonCode, _: Any
    ) -> None:
        with self._condition:
            self._acknowledgements[message_id] = reason
            self._condition.notify_all()


def _check_topic(topic: str, parameter_name: str) -> None:
    if not topic.isprintable() or "#" in topic or "+" in topic:
        raise BadRequest(f"expected {parameter_name} without wildcards, got {topic!r}")
