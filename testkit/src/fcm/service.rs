//! Routes, checks and records the fake's requests.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Deref;
use std::time::Instant;

use hyper::Method;

use super::FakeFcm;
use super::message::SendBody;
use super::oauth::TokenEndpoint;
use crate::http::Script;
use crate::{HttpRequest, Reply};

/// A well-formed, authorised send. `arrived`, `version` and the like come from [`HttpRequest`].
#[derive(Clone, Debug)]
pub struct FcmRequest {
    /// The row's id, which starts the data key `outbox_id`. 0 where that is missing or starts with no number.
    pub id: u64,
    /// Empty for another kind of target.
    pub token: String,
    pub topic: Option<String>,
    pub data: BTreeMap<String, String>,
    /// The reply as scripted, which may still be held back. A script itself sees [`Reply::ok`] here.
    pub reply: Reply,
    pub http: HttpRequest,
}

impl FcmRequest {
    /// The whole `message` object.
    pub fn message(&self) -> serde_json::Value {
        self.http.json()["message"].take()
    }

    pub fn is_accepted(&self) -> bool {
        self.reply.is_success()
    }
}

impl Deref for FcmRequest {
    type Target = HttpRequest;

    fn deref(&self) -> &HttpRequest {
        &self.http
    }
}

/// The lean record of a send.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub id: u64,
    pub at: Instant,
    pub accepted: bool,
}

/// A request that failed the fake's own checks, and so never reached the script.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub status: u16,
    pub reason: String,
}

#[derive(Default)]
pub(super) struct Service {
    pub lean: bool,
    pub oauth: TokenEndpoint,
    pub script: Script<FcmRequest>,
    pub queued_by_token: HashMap<String, VecDeque<Reply>>,
    pub fixed_by_token: HashMap<String, Reply>,
    pub arrivals: Vec<Arrival>,
    pub accepted: usize,
    pub requests: Vec<FcmRequest>,
    pub validations: Vec<FcmRequest>,
    pub refusals: Vec<Refusal>,
}

impl Service {
    pub fn answer(&mut self, request: HttpRequest) -> Reply {
        self.route(request).unwrap_or_else(|(reply, reason)| {
            self.refusals.push(Refusal { status: reply.status_code().unwrap_or_default(), reason });
            *reply
        })
    }

    fn route(&mut self, request: HttpRequest) -> Result<Reply, (Box<Reply>, String)> {
        let refuse = |reply, reason: &str| (Box::new(reply), reason.to_owned());
        let path = request.uri.path();
        let is_post = request.method == Method::POST;
        if is_post && path == "/token" {
            return self.oauth.answer(&request).map_err(|error| {
                let reason = format!("{error:#}");
                refuse(Reply::invalid_grant(&reason), &reason)
            });
        }
        let project = path.strip_prefix("/v1/projects/").and_then(|rest| rest.strip_suffix("/messages:send"));
        let Some(project) = project.filter(|_| is_post) else {
            return Err(refuse(Reply::html(404), &format!("no such route: {} {path}", request.method)));
        };
        if !self.oauth.authorises(&request) {
            return Err(refuse(Reply::unauthenticated(), "no valid access token"));
        }
        if project != FakeFcm::PROJECT {
            return Err(refuse(Reply::permission_denied(), &format!("no such project: {project}")));
        }
        let invalid = |reason: &str| refuse(Reply::fcm_error(400, Some("INVALID_ARGUMENT"), reason), reason);
        if !request.header("content-type").is_some_and(|kind| kind.starts_with("application/json")) {
            return Err(invalid("the content type is not JSON"));
        }
        let body = SendBody::parse(&request.body).map_err(|error| invalid(&error.to_string()))?;
        Ok(self.send(body, request))
    }

    fn send(&mut self, body: SendBody, http: HttpRequest) -> Reply {
        let message = body.message;
        let mut request = FcmRequest {
            id: message.data.get("outbox_id").and_then(|id| id.split('-').next()?.parse().ok()).unwrap_or_default(),
            token: message.token.unwrap_or_default(),
            topic: message.topic,
            data: message.data,
            reply: Reply::ok(),
            http,
        };
        let mut reply = self.scripted_reply(&request);
        if reply.is_bare_ok() {
            let (project, number) = (FakeFcm::PROJECT, self.arrivals.len());
            reply = reply.json_body(format!(r#"{{"name":"projects/{project}/messages/{number}"}}"#));
        }
        if body.validate_only {
            request.reply = reply.clone();
            self.validations.push(request);
            return reply;
        }
        let accepted = reply.is_success();
        self.accepted += usize::from(accepted);
        self.arrivals.push(Arrival { id: request.id, at: request.arrived, accepted });
        if !self.lean {
            request.reply = reply.clone();
            self.requests.push(request);
        }
        reply
    }

    fn scripted_reply(&mut self, request: &FcmRequest) -> Reply {
        let queued = self.queued_by_token.get_mut(&request.token).and_then(VecDeque::pop_front);
        queued
            .or_else(|| self.fixed_by_token.get(&request.token).cloned())
            .unwrap_or_else(|| self.script.reply(request))
    }
}
