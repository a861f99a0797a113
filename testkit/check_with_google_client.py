"""Sends through the fake FCM with Google's own Python client. See README.md for how to run it."""

import datetime
import pathlib
import socket
import subprocess
import sys
import tempfile
import warnings

import firebase_admin
from firebase_admin import credentials, exceptions, messaging

# The fake-fcm program answers each of these device tokens with the error that it names.
EXPECTED_ERRORS = {
    "unregistered": messaging.UnregisteredError,
    "sender-id-mismatch": messaging.SenderIdMismatchError,
    "invalid-argument": exceptions.InvalidArgumentError,
    "invalid-token": exceptions.InvalidArgumentError,
    "third-party-auth-error": messaging.ThirdPartyAuthError,
    "unauthenticated": exceptions.UnauthenticatedError,
    "permission-denied": exceptions.PermissionDeniedError,
    "not-found": exceptions.NotFoundError,
    "project-quota-exceeded": exceptions.ResourceExhaustedError,
    "quota-exceeded": messaging.QuotaExceededError,
    "internal": exceptions.InternalError,
    "unavailable": exceptions.UnavailableError,
    "html-502": exceptions.UnknownError,
}


def allow_only_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise socket.gaierror(f"this check stays on loopback, not {arguments[0]}")


def full_message():
    return messaging.Message(
        token="device",
        data={"outbox_id": "1", "title": "대여 승인"},
        android=messaging.AndroidConfig(priority="high", ttl=datetime.timedelta(seconds=59.5)),
        webpush=messaging.WebpushConfig(headers={"TTL": "60", "Urgency": "high"}),
        apns=messaging.APNSConfig(
            headers={"apns-priority": "5", "apns-expiration": "1800000000"},
            payload=messaging.APNSPayload(messaging.Aps(content_available=True)),
        ),
    )


def visible_message():
    """Has every platform field that the client knows."""
    second = datetime.timedelta(seconds=1.5)
    android = messaging.AndroidNotification(
        title="t", body="b", icon="i", color="#00ff00", sound="default", tag="t", click_action="OPEN",
        body_loc_key="k", body_loc_args=["a"], title_loc_key="k", title_loc_args=["a"], channel_id="c",
        image="https://example.com/i.png", ticker="t", sticky=True, event_timestamp=datetime.datetime(2027, 1, 1),
        local_only=True, priority="max", vibrate_timings_millis=[100, 1500], default_vibrate_timings=False,
        default_sound=True, light_settings=messaging.LightSettings("#00ff0080", 100, second),
        default_light_settings=False, visibility="private", notification_count=3, proxy="if_priority_lowered",
    )
    alert = messaging.ApsAlert(title="t", subtitle="s", body="b", loc_key="k", loc_args=["a"])
    aps = messaging.Aps(alert, badge=3, sound=messaging.CriticalSound("bell", True, 0.5), mutable_content=True)
    action = messaging.WebpushNotificationAction("open", "Open")
    return messaging.Message(
        token="device",
        notification=messaging.Notification("t", "b", "https://example.com/i.png"),
        android=messaging.AndroidConfig(
            collapse_key="c", restricted_package_name="p", data={"k": "v"}, notification=android,
            fcm_options=messaging.AndroidFCMOptions("label"), direct_boot_ok=True,
            bandwidth_constrained_ok=True, restricted_satellite_ok=True,
        ),
        apns=messaging.APNSConfig(
            {"apns-push-type": "alert", "apns-priority": "10"}, messaging.APNSPayload(aps, own={"k": 1}),
            messaging.APNSFCMOptions("label", "https://example.com/i.png"), live_activity_token="t",
        ),
        webpush=messaging.WebpushConfig(
            notification=messaging.WebpushNotification("t", "b", actions=[action], require_interaction=True),
            fcm_options=messaging.WebpushFCMOptions("https://example.com/"),
        ),
        fcm_options=messaging.FCMOptions("label"),
    )


def check(label, message, expected, dry_run=False):
    try:
        outcome = messaging.send(message, dry_run=dry_run)
    except exceptions.FirebaseError as error:
        outcome = error
    passed = type(outcome) is expected
    shown = outcome if isinstance(outcome, str) else type(outcome).__name__
    print(f"{'ok' if passed else 'WRONG':6}{label:26}{shown}")
    return passed


def check_all():
    notice = messaging.Message(topic="news", notification=messaging.Notification("title", "body"))
    too_big = messaging.Message(token="device", data={"k": "x" * 4096})
    too_big_for_a_topic = messaging.Message(topic="news", data={"k": "x" * 2048})
    reserved = messaging.Message(token="device", data={"from": "x"})
    yield check("data message", full_message(), str)
    yield check("validate only", full_message(), str, dry_run=True)
    yield check("notification to a topic", notice, str)
    yield check("every platform field", visible_message(), str)
    yield check("2,049 bytes to a topic", too_big_for_a_topic, exceptions.InvalidArgumentError)
    yield check("4,097 bytes", too_big, exceptions.InvalidArgumentError)
    yield check("reserved key", reserved, exceptions.InvalidArgumentError)
    for token, error in EXPECTED_ERRORS.items():
        yield check(token, messaging.Message(token=token), error)


def main(fake_fcm):
    sys.addaudithook(allow_only_loopback)
    warnings.filterwarnings("ignore", "Message.token is deprecated")
    with tempfile.TemporaryDirectory() as folder:
        key = str(pathlib.Path(folder, "key.json"))
        command = [fake_fcm, "--listen", "127.0.0.1:0", "--key-file", key]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as fake:
            try:
                url = fake.stdout.readline().removeprefix("listening on ").split(",")[0]
                messaging._MessagingService.FCM_URL = url + "/v1/projects/{0}/messages:send"
                firebase_admin.initialize_app(credentials.Certificate(key))
                results = list(check_all())
            finally:
                fake.terminate()
    print(f"{sum(results)} of {len(results)} as expected")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
