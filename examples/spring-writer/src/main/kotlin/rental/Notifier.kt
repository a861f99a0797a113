package rental

import java.time.LocalDateTime
import java.time.ZoneId
import org.springframework.jdbc.core.JdbcTemplate
import org.springframework.stereotype.Component
import org.springframework.transaction.annotation.Propagation
import org.springframework.transaction.annotation.Transactional

@Component
@Transactional(propagation = Propagation.MANDATORY) // throws if the caller has no transaction
class Notifier(private val jdbc: JdbcTemplate) {
    fun toMember(memberId: Long, type: String, vararg values: String) =
        write(memberId, withToken("member_id = ?", memberId), type, values)

    fun toAdmins(type: String, vararg values: String) =
        write(null, withToken("role = ?", "ADMIN"), type, values)

    // Not INSERT … SELECT, which would lock every member that it reads.
    private fun withToken(condition: String, value: Any) =
        jdbc.queryForList("SELECT member_id FROM member WHERE $condition AND fcm_token <> ''", Long::class.java, value)

    private fun write(memberId: Long?, receivers: List<Long?>, type: String, values: Array<out String>) {
        val now = LocalDateTime.now(ZoneId.of("Asia/Seoul"))
        jdbc.update(
            "INSERT INTO notifications (member_id, type, format_values, is_read, created_at) VALUES (?, ?, ?, FALSE, ?)",
            memberId, type, join(values), now,
        )
        val notificationId = jdbc.queryForObject("SELECT LAST_INSERT_ID()", Long::class.java)
        for (receiver in receivers) {
            jdbc.update(
                """INSERT INTO notification_push_outbox
                   (notification_id, receiver_id, delivery_status, retry_count, next_retry_at, created_at, updated_at)
                   VALUES (?, ?, 'PENDING', 0, ?, ?, ?)""",
                notificationId, receiver, now, now, now,
            )
        }
    }

    // Only the last value may hold a comma, and the column takes 255 characters.
    private fun join(values: Array<out String>): String {
        val text = (values.dropLast(1).map { it.replace(',', ' ') } + values.takeLast(1)).joinToString(",")
        return text.substring(0, text.offsetByCodePoints(0, minOf(255, text.codePointCount(0, text.length))))
    }
}
