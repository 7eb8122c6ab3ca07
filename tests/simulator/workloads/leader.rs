//! Leader routes, and the fence of the role `primary`.

use std::cell::RefCell;

use super::grants::Grants;
use super::once::AtMostOnce;
use crate::app::{Reply, Visit, reply};
use crate::client::Call;

pub const ROUTES: &str = r#"
    [routes.leader]
    path = "/leader"
    mode = "leader"
"#;

#[derive(Default)]
pub struct Leader {
    requests: AtMostOnce,
    grants: RefCell<Grants>,
}

impl Leader {
    pub async fn call(&self) -> bool {
        let number = self.requests.begin();
        let answer = Call::post("/leader").header("X-Number", number).send().await;
        self.requests.end(number, &answer);
        answer.expect_service(&[200])
    }

    pub async fn serve(&self, visit: &Visit) -> Reply {
        self.check_grant(visit);
        self.requests.run(visit);
        visit.host.app.work().await;
        reply(200, "")
    }

    pub fn check_grant(&self, visit: &Visit) {
        self.grants.borrow_mut().check("the leader", visit);
    }
}
