//! OpenCL memory.

use ibcomm::opencl::opencl3::event::{
    CL_COMPLETE, Event, create_user_event, set_user_event_status,
};

super::test_device!(opencl);

impl super::Stall for Session {
    fn hold(&self) -> Box<dyn FnOnce() + Send> {
        let gate = Event::new(create_user_event(self.stream().context().unwrap()).unwrap());
        // SAFETY: the event is live.
        unsafe { self.stream().enqueue_barrier_with_wait_list(&[gate.get()]) }.unwrap();
        Box::new(move || set_user_event_status(gate.get(), CL_COMPLETE).unwrap())
    }
}
