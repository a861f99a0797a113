import io.netty.bootstrap.Bootstrap;
import io.netty.buffer.Unpooled;
import io.netty.channel.*;
import io.netty.channel.epoll.*;
import io.netty.handler.codec.http.*;
import io.netty.util.AsciiString;
import java.net.URI;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.concurrent.Semaphore;
import java.util.function.LongConsumer;

/** Sends over kept-alive HTTP/1.1 connections on one event loop. */
final class Sender {
    private final Semaphore slots;
    private final EventLoop loop = new MultiThreadIoEventLoopGroup(1, EpollIoHandler.newFactory()).next();
    /** Touched only on the event loop. */
    private final Deque<Lane> idle = new ArrayDeque<>();
    private final Bootstrap bootstrap;
    private final String path;
    private final AsciiString host;
    private final AsciiString authorization;
    private final LongConsumer onAccepted;

    Sender(String endpoint, ServiceAccount account, int inFlight, LongConsumer onAccepted) throws Exception {
        slots = new Semaphore(inFlight);
        URI uri = URI.create(endpoint);
        bootstrap = new Bootstrap().group(loop).channel(EpollSocketChannel.class).remoteAddress(uri.getHost(), uri.getPort());
        path = "/v1/projects/" + account.project() + "/messages:send";
        host = AsciiString.of(uri.getAuthority());
        authorization = AsciiString.of("Bearer " + account.accessToken());
        this.onAccepted = onAccepted;
    }

    /** Waits for a free slot, not for the reply. */
    void send(long id, byte[] body) throws InterruptedException {
        slots.acquire();
        loop.execute(() -> {
            if (!idle.isEmpty()) {
                idle.pop().write(id, body);
                return;
            }
            var lane = new Lane();
            bootstrap.clone().handler(lane).connect().addListener(connect -> {
                if (!connect.isSuccess()) {
                    Peer.die(connect.cause());
                }
                lane.write(id, body);
            });
        });
    }

    /** One connection, with at most one request on it. */
    private final class Lane extends SimpleChannelInboundHandler<HttpObject> {
        private Channel channel;
        private long id;

        @Override
        public void handlerAdded(ChannelHandlerContext context) {
            channel = context.channel();
            channel.pipeline().addFirst(new HttpClientCodec());
        }

        void write(long id, byte[] body) {
            this.id = id;
            var request = new DefaultFullHttpRequest(HttpVersion.HTTP_1_1, HttpMethod.POST, path, Unpooled.wrappedBuffer(body));
            request.headers()
                .add(HttpHeaderNames.HOST, host)
                .add(HttpHeaderNames.AUTHORIZATION, authorization)
                .add(HttpHeaderNames.CONTENT_TYPE, HttpHeaderValues.APPLICATION_JSON)
                .addInt(HttpHeaderNames.CONTENT_LENGTH, body.length);
            channel.writeAndFlush(request, channel.voidPromise());
        }

        @Override
        protected void channelRead0(ChannelHandlerContext context, HttpObject part) {
            if (part instanceof HttpResponse response && response.status().code() != 200) {
                Peer.die(new IllegalStateException("row " + id + " was answered with " + response.status()));
            }
            if (part instanceof LastHttpContent) {
                onAccepted.accept(id);
                idle.push(this);
                slots.release();
            }
        }

        @Override
        public void channelInactive(ChannelHandlerContext context) {
            if (!idle.remove(this)) {
                Peer.die(new IllegalStateException("the connection closed under row " + id));
            }
        }

        @Override
        public void exceptionCaught(ChannelHandlerContext context, Throwable error) {
            Peer.die(error);
        }
    }
}
